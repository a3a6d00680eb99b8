"""Hosts of a Ray cluster compare their copies of a model byte for byte."""

import pytest

from text_gen.cluster.fingerprint import fingerprints, require_same
from text_gen.errors import Failure

SIZE = (64 << 20) + 100_000


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.truncate(SIZE)
    return tmp_path


@pytest.mark.parametrize("offset", [500_000, (64 << 20) - 1, 64 << 20, SIZE - 1, SIZE])
def test_one_byte_anywhere_in_the_weights_makes_another_model(model, offset):
    first = fingerprints(model)
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(offset)
        weights.write(b"\1")
    with pytest.raises(Failure, match=r"differs in model\.safetensors,"):
        require_same(model, first)


def test_hashing_reports_its_progress(model):
    reports = []
    require_same(model, fingerprints(model), lambda _, done, total: reports.append((done, total)))
    assert reports == [(done, SIZE + 2) for done in (2, (64 << 20) + 2, SIZE + 2)]
