"""The shard process: loads one rank's part of a model, and serves it to the router."""

from text_gen.shard.process import serve

__all__ = ["serve"]
