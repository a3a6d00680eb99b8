"""The one kind of error that users are meant to read."""


class Failure(Exception):
    """What happened, why, and what to do about it. Shown without a traceback."""

    def __init__(self, what: str, why: str, remedy: str) -> None:
        super().__init__(what, why, remedy)
        self.what = what
        self.why = why
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.what}: {self.why}. {self.remedy}."


def without_torch() -> Failure:
    why = "only native families on a CPU, with text and from safetensors or GGUF, are served without it"
    return Failure("PyTorch is not installed", why, "Run `make install`, or `pip install torch` in this environment")


def is_torch_missing(error: Exception) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name == "torch"


class CaptureFailed(Exception):
    """After a failed capture of a CUDA graph, torch's allocators cannot be trusted. So the shard must start afresh."""
