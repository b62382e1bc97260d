"""Checks of onnxruntime's results: `--verify`, `acdc compare`, and what passes only guess."""
