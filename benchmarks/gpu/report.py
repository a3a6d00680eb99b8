"""Keeps each record in the file of results, and prints it beside the GPU's limit."""

import json
from dataclasses import dataclass, field
from typing import Any, TextIO

_LIMITS = {"bytes": "bytes_a_second", "flops": "flops_a_second"}
_UNPRINTED = {"stage", "name", "passed", *_LIMITS}


@dataclass
class Report:
    file: TextIO
    failures: list[str] = field(default_factory=list)
    _rates: dict[str, float] = field(default_factory=dict)

    def add(self, stage: str, record: dict[str, Any]) -> None:
        self._rates |= {work: record[rate] for work, rate in _LIMITS.items() if rate in record}
        if floors := [record[work] / rate for work, rate in self._rates.items() if work in record]:
            record["share_of_limit"] = 1e6 * max(floors) / record["microseconds"]
        print(json.dumps({"stage": stage, **record}), file=self.file, flush=True)
        if record.get("passed") is False:
            self.failures.append(f"{stage}: {record['name']}")
        verdict = {True: "ok", False: "FAILED", None: ""}[record.get("passed")]
        values = ", ".join(_worded(name, value) for name, value in record.items() if name not in _UNPRINTED)
        print(f"{verdict:6} {stage}: {record['name']}: {values}", flush=True)


def _worded(name: str, value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    figure = f"{value:.0%}" if name == "share_of_limit" else f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"
    return f"{name.replace('_', ' ')} {figure}"
