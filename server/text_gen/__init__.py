"""text-gen: a server for large language models, and a Python API that is DeepSpeed-MII's with some additions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from text_gen.sdk import (
        Client,
        DeploymentNotFoundError,
        Pipeline,
        RequestError,
        Response,
        StartError,
        UnknownArgument,
        client,
        pipeline,
        serve,
    )

__all__ = [
    "Client",
    "DeploymentNotFoundError",
    "Pipeline",
    "RequestError",
    "Response",
    "StartError",
    "UnknownArgument",
    "client",
    "pipeline",
    "serve",
]


def __getattr__(name: str) -> Any:
    # Every shard imports this package at its start, and needs none of these.
    if name in __all__:
        return getattr(import_module("text_gen.sdk"), name)
    raise AttributeError(f"module 'text_gen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
