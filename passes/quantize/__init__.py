"""Narrowing a model: all that `--quantize` knows without running one."""
