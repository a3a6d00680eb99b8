"""Every operation in plain torch: the reference for the kernels, and what models from transformers run on."""
