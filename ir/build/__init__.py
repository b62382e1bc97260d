"""The builder, and the idioms that rules write with it."""
