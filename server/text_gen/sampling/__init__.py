"""From logits to tokens. `types` is shared by all back ends; the rest is the plain torch twin of the CPU kernels."""
