"""From logits to tokens. `types` is shared by all back ends; the rest is the torch reference of the CPU kernels."""
