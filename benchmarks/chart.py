"""The benchmark's rates as bars, a panel for each workload."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import LIMIT, OURS, TWO_SHARDS
from benchmarks.workloads import WORKLOADS


def draw(medians: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    workloads = [name for name in medians[OURS] if name in WORKLOADS]
    servers = [name for name in medians if name not in (LIMIT, TWO_SHARDS)]
    colours = ["#1f6feb" if name == OURS else "#9aa4b0" for name in servers]
    figure = Figure(figsize=(1.4 + 2 * len(workloads), 1.2 + 0.4 * len(servers)), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        rates = [medians[name][workload] for name in servers]
        # Beside the bars, since the shortest cannot hold a number.
        labels = [f"{rate:.{int(rate < 20)}f}" for rate in rates]
        axes.bar_label(axes.barh(servers, rates, color=colours), labels, padding=2)
        axes.margins(x=0.3)
        if limit := medians.get(LIMIT, {}).get(workload):
            axes.axvline(limit, color="black", linestyle=":")
            axes.set_xlabel(f"limit: {limit:.0f}", loc="right")
        axes.set(title=workload, xticks=[], ylim=(len(servers) - 0.4, -0.6))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    # Text stays text, and ids stay the same, so that the file is small and its changes can be read.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "text-gen"}):
        figure.savefig(path)
