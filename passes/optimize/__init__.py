"""Passes that keep what a model computes, and make it cheaper."""
