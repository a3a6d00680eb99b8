"""The blocks that models are built from.

A layer is plain data: which parts of which stored tensors this rank needs, and which operations to apply. It holds no
weights and imports no torch, so the same object serves as the manifest of a checkpoint and runs on any back end.
"""
