"""A sweep as a table and as a chart."""

from collections.abc import Sequence
from pathlib import Path

from text_gen.bench.sweep import Level

_HEADINGS = ("streams", "tokens/s", "first token", "p99", "next token", "p99", "request", "tokens in", "out")


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """A table under the first line, with all columns but the first set to the right."""
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = (
        [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])] for name, *cells in (lines[0], rule, *lines[1:])
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def table(levels: Sequence[Level]) -> str:
    def cells(level: Level) -> list[str]:
        times = level.first_token_median, level.first_token_p99, level.gap_median, level.gap_p99, level.request_median
        lengths = ("" if mean is None else f"{mean:.0f}" for mean in (level.tokens_in, level.tokens_out))
        return [str(level.streams), f"{level.tokens_a_second:.1f}", *map(_duration, times), *lengths]

    return markdown([_HEADINGS, *map(cells, levels)])


def draw(levels: Sequence[Level], title: str, path: Path) -> None:
    """Latency against throughput, in the format that the suffix names."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {
        "Time to the first token, ms": [(level.first_token_median, level.first_token_p99) for level in levels],
        "Time to the next token, ms": [(level.gap_median or 0.0, level.gap_p99 or 0.0) for level in levels],
    }
    rates = [level.tokens_a_second for level in levels]
    for axes, (label, seconds) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        medians, tails = ([1e3 * value for value in series] for series in zip(*seconds, strict=True))
        axes.plot(rates, medians, "o-", label="median, marked with the streams")
        axes.plot(rates, tails, ".--", label="99th percentile")
        for level, point in zip(levels, zip(rates, medians, strict=True), strict=True):
            axes.annotate(str(level.streams), point, xytext=(5, -10), textcoords="offset points")
        axes.set(xlabel="Output tokens a second", ylabel=label, xlim=(0, 1.1 * max(rates)), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
