"""What asks the judge about onnxruntime's results: `--verify`, `acdc compare`, and guesses."""
