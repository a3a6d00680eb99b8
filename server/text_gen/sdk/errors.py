"""What the Python API raises."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

from text_gen.errors import Failure


class StartError(RuntimeError):
    """A server did not start. Each of `failures` says what is wrong, why, and what to do."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        super().__init__(failures)
        self.failures = list(failures)

    def __str__(self) -> str:
        return "\n".join(f"{one.what}\n  why: {one.why}\n  fix: {one.remedy}" for one in self.failures)


class RequestError(RuntimeError):
    """A request failed. `kind` is the server's `error_type`, or "connection"."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])


class DeploymentNotFoundError(LookupError):
    """No server of this name is running."""


class UnknownArgument(TypeError):
    """An option or a generate argument that does not exist."""


def refusal(what: str, why: str, remedy: str) -> StartError:
    return StartError([Failure(what, why, remedy)])


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            near = get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The known ones are {', '.join(sorted(known))}."
            raise UnknownArgument(f"Unknown argument {name!r}. {hint}")
