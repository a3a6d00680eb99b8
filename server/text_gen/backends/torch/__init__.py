"""The one runner for every model on torch: native families on a GPU, and transformers' models on a GPU or a CPU.

On a GPU a step is only queued, so the host prepares the next while it runs.
"""
