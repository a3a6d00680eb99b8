"""GGUF, llama.cpp's format, which has a model's config, tokenizer and tensors in one file or a split set of them."""
