"""text-gen: a server for large language models."""
