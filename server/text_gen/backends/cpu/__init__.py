"""The CPU back end: a model is recorded once as a program of Rust kernels. It does not import torch."""
