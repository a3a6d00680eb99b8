"""Compares our prompts with transformers' under each template in the folder that TEMPLATES names."""

import collections
import os
from pathlib import Path

from chats import CHATS
from prompts import FAULTS, Template


def test_every_chat_renders_as_in_transformers_or_loses_nothing(tmp_path):
    files = sorted(Path(os.environ["TEMPLATES"]).glob("*.jinja"))
    assert files, "TEMPLATES has to name a folder of .jinja files"
    counts, faults = collections.Counter(), []
    for file in files:
        template = Template(tmp_path / file.stem, file.read_text())
        for name, body in CHATS.items():
            verdict, detail = template.judge(body)
            counts[verdict] += 1
            if verdict in FAULTS:
                faults.append(f"{file.name}, {name}: {verdict}: {detail}")
    print(f"\n{len(files)} templates and {len(CHATS)} chats:")
    for verdict in dict.fromkeys([*counts, *FAULTS]):
        print(f"{counts[verdict]:6} {verdict}")
    assert not faults, "\n".join(faults)
