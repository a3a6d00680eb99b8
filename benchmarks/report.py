"""The benchmark's figures, as a Markdown table."""

from collections import defaultdict
from statistics import median

from text_gen.bench.report import markdown

OURS = "text-gen"
TWO_SHARDS = "text-gen, 2 shards"
NO_SPECULATION = "text-gen, --speculate 0"
# Weights that are packed into fewer bits can pass it, and so can speculation.
LIMIT = "the limit"
WORST_GAP = "mixed: worst gap"
START = "start to first token"
MEMORY = "memory"
# In these columns the best peer is the lowest, and a ratio under 1 is a win.
_COSTS = {WORST_GAP: "{:.2f} s", START: "{:.2f} s", MEMORY: "{:.0f} MiB"}


class Figures:
    def __init__(self) -> None:
        self._samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, contender: str, column: str, value: float) -> None:
        self._samples[contender][column].append(value)

    def medians(self) -> dict[str, dict[str, float]]:
        rows = sorted(self._samples.items(), key=lambda row: (row[0] != OURS, row[0] == LIMIT, row[0] == TWO_SHARDS))
        return {name: {column: median(values) for column, values in row.items()} for name, row in rows}

    def table(self) -> str:
        """Medians, then ratios."""
        medians = self.medians()
        ours = medians[OURS]
        peers = [row for name, row in medians.items() if name not in (OURS, TWO_SHARDS, NO_SPECULATION, LIMIT)]
        rows = {
            name: {column: _COSTS.get(column, "{:.1f}").format(value) for column, value in row.items()}
            for name, row in medians.items()
        }
        if peers:
            best = {column: (min if column in _COSTS else max)(peer[column] for peer in peers) for column in ours}
            rows["text-gen / best peer"] = {column: f"{ours[column] / best[column]:.2f}" for column in ours}
        if limit := medians.get(LIMIT):
            rows["text-gen / limit"] = {column: f"{ours[column] / limit[column]:.0%}" for column in limit}
        if two := medians.get(TWO_SHARDS):
            rows["2 shards / 1 shard"] = {column: f"{two[column] / ours[column]:.2f}" for column in two}
        if plain := medians.get(NO_SPECULATION):
            rows["with / without speculation"] = {column: f"{ours[column] / plain[column]:.2f}" for column in plain}
        return markdown(
            [["", *ours], *([name, *(row.get(column, "") for column in ours)] for name, row in rows.items())]
        )
