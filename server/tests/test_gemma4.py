"""What Gemma 4's shared KV and per-layer tables come to in memory, and what it refuses."""

from pathlib import Path

import pytest
from checkpoints import VOCABULARY
from families import fields_of

from text_gen import formats, models
from text_gen.checkpoint.config import Config, NotNative
from text_gen.errors import Failure
from text_gen.layers.per_layer_inputs import PerLayerInput
from text_gen.layers.split import Rank
from text_gen.layers.weights import find_all

CONFIG = Config(Path("config.json"), fields_of("gemma4_text") | {"vocab_size": VOCABULARY})


def test_the_ranks_divide_the_tables_and_quantize_them_as_the_vocabulary():
    weights = formats.choose_weights(CONFIG, models.describe(CONFIG, Rank()), None, "int4")
    parts = [models.describe(CONFIG, Rank(index, 3), weights) for index in range(3)]
    tables = [source.table for part in parts for source in find_all(PerLayerInput, part)]
    assert sum(table.size for table in tables) == VOCABULARY * 4 * 12
    assert {table.form for table in tables} == {parts[0].vocabulary.embedding.form}


def test_layers_that_share_keys_and_values_take_no_cache():
    specs = dict.fromkeys(models.describe(CONFIG, Rank()).cache_specs())
    assert [(spec.head_dim, spec.window) for spec in specs] == [(16, 20), (32, None)]


@pytest.mark.parametrize(
    ("field", "value", "kind"),
    [
        ("use_bidirectional_attention", "all", Failure),
        ("num_kv_shared_layers", 3, Failure),
        ("per_layer_config", {"1": {"intermediate_size": 8}}, NotNative),
        ("per_layer_config", {"1": {"head_dim": 8}, "3": {"head_dim": 32}}, NotNative),
        ("rope_parameters", {"rope_type": "default", "rope_theta": 500}, NotNative),
    ],
)
def test_what_it_does_not_compute_is_named(field, value, kind):
    with pytest.raises(Failure, match=f"`{field}") as caught:
        models.describe(Config(CONFIG.path, CONFIG.fields | {field: value}), Rank())
    assert type(caught.value) is kind
