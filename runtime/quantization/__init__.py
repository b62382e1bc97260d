"""`--quantize`: measures a model on examples, narrows it, tunes it, and confirms the result."""
