"""Ranks' shares cover every weight once, and never cut through a group or a block that has one scale."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from text_gen import models
from text_gen.checkpoint.config import Config
from text_gen.errors import Failure
from text_gen.layers.split import Granularity, Rank
from text_gen.layers.weights import Dense, Matrix, find_all, linears


@dataclass(frozen=True)
class Blocked(Dense):
    granularity: Granularity = Granularity()  # noqa: RUF009


def parts(ranks, block, **fields):
    config = Config(Path("config.json"), {"hidden_size": 24, "num_hidden_layers": 1, "vocab_size": 50} | fields)
    weights = {linear.name: Blocked(granularity=block) for linear in linears(models.describe(config, Rank()))}
    return [models.describe(config, Rank(index, ranks), weights) for index in range(ranks)]


@pytest.mark.parametrize("seed", range(4))
def test_shares_are_whole_blocks(seed):
    chance = random.Random(seed)
    for _ in range(60):
        block, keys = Granularity(*chance.choices([1, 4, 6, 16, 32], k=2)), chance.randint(1, 5)
        fields = {"num_key_value_heads": keys, "num_attention_heads": keys * chance.randint(1, 6)}
        fields |= {"head_dim": chance.choice([2, 8, 12]), "intermediate_size": chance.randint(1, 99)}
        taken = {}
        for part in parts(chance.randint(1, 9), block, model_type="llama", **fields):
            for matrix in find_all(Matrix, part):
                for linear in linears(matrix):
                    own = np.zeros((linear.outputs, linear.inputs), int)
                    for piece in (piece for piece in matrix.pieces if piece.linear == linear):
                        own[piece.outputs.start : piece.outputs.stop, piece.inputs.start : piece.inputs.stop] += 1
                    corners = own[:: block.outputs, :: block.inputs]
                    whole_blocks = np.kron(corners, np.ones(block, int))[: linear.outputs, : linear.inputs]
                    assert (own == whole_blocks).all(), (fields, block, linear.name)
                    taken[linear.name] = taken.get(linear.name, 0) + own
        for name, counts in taken.items():
            # Several ranks may hold one KV head.
            assert counts.min() >= 1 and (counts.max() == 1 or name.endswith(("k_proj", "v_proj"))), (fields, block)


def test_a_fused_layer_whose_parts_start_inside_a_block_is_refused_by_name():
    fields = {"model_type": "phi3", "num_attention_heads": 2, "intermediate_size": 20}
    assert parts(1, Granularity(outputs=12), **fields)
    with pytest.raises(Failure, match=r"gate_up_proj` cannot be split: it would be cut at 20, inside a group of 12"):
        parts(2, Granularity(outputs=12), **fields)


def test_tied_matrices_stay_one_when_weights_are_put_in():
    fields = {"model_type": "llama", "num_attention_heads": 2, "intermediate_size": 8, "tie_word_embeddings": True}
    [model] = parts(1, Granularity(2, 2), **fields)
    assert model.vocabulary.embedding is model.vocabulary.head
    assert model.vocabulary.head.pieces[0].linear.weight.granularity == (2, 2)
