"""Reading and writing models, without loss and without leaving half a file."""
