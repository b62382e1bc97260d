"""The builder, and the phrases that rules write with it."""
