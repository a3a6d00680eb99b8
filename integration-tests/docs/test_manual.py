"""The commands of the README and of the reference pages work as they are written."""

import json

import pytest
from pages import run_page

pytestmark = pytest.mark.thorough


def test_batch(tmp_path):
    run_page("docs/batch.md", tmp_path)
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [(line["custom_id"], line["response"]["status_code"]) for line in results] == [("city", 200), ("count", 200)]
