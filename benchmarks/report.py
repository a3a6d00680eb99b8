"""The benchmark's figures, as a Markdown table."""

from collections import defaultdict
from statistics import median

OURS = "text-gen"
TWO_SHARDS = "text-gen, 2 shards"
WORST_GAP = "mixed: worst gap"
START = "start to first token"
_SECONDS = (WORST_GAP, START)


class Figures:
    def __init__(self) -> None:
        self._samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, contender: str, column: str, value: float) -> None:
        self._samples[contender][column].append(value)

    def table(self) -> str:
        """Medians, then ratios. In a column of seconds the best peer is the lowest, and a ratio under 1 is a win."""
        medians = {
            name: {column: median(values) for column, values in row.items()} for name, row in self._samples.items()
        }
        ours = medians[OURS]
        peers = [row for name, row in medians.items() if name not in (OURS, TWO_SHARDS)]
        rows = {
            name: {column: _format(column, value) for column, value in row.items()} for name, row in medians.items()
        }
        if peers:
            best = {column: (min if column in _SECONDS else max)(peer[column] for peer in peers) for column in ours}
            rows["text-gen / best peer"] = {column: f"{ours[column] / best[column]:.2f}" for column in ours}
        if two := medians.get(TWO_SHARDS):
            rows["2 shards / 1 shard"] = {column: f"{two[column] / ours[column]:.2f}" for column in two}

        lines = [["", *ours], *([name, *(row.get(column, "") for column in ours)] for name, row in rows.items())]
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        padded = ([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])] for name, *cells in lines)
        return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def _format(column: str, value: float) -> str:
    return f"{value:.2f} s" if column in _SECONDS else f"{value:.1f}"
