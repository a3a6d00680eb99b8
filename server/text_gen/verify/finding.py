"""The outcome of one comparison."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    remedy: str | None = None
    """None if the two agree."""
