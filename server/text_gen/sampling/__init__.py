"""From logits to tokens: the types that the CPU's sampler and torch's share."""
