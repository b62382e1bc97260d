"""A model's weights: which tensors they are, where they are kept, and what users call them."""
