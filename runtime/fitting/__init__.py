"""`--on` and `--runner`: making a model give the right outputs on another runtime."""
