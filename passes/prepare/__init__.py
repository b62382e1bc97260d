"""The passes that bring a model to the form which the others expect."""
