"""A native model on an NVIDIA GPU. A step is only queued there, so the host prepares the next while it runs."""
