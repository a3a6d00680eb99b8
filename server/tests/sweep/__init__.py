"""`make test-models`: every type of model that transformers knows, at a tiny size, through the check and the engine."""
