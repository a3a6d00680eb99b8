"""The Triton kernels. Each has a reference in torch, and nothing imports them before Triton is known to work.

Two rules hold for all. Whatever changes from step to step is neither a constant nor specialized, so that nothing
compiles after warm-up. And an offset that grows with the cache, the batch or the experts is computed in 64 bits.
"""
