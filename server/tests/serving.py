"""The check and then a shard's own way of loading, as a start goes through them."""

import pytest
from checkpoints import random_ids
from driving import complete, start_engine

from text_gen.check.memory import Machine
from text_gen.check.run import Refusal, check
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import locate
from text_gen.options import CheckOptions, ShardOptions
from text_gen.shard.backend import load_backend

PROMPT = random_ids(30)


def plan_of(folder, **flags):
    return check(locate(str(folder)), CheckOptions(model=str(folder), **flags), Machine(1 << 34), folder).plan


def refusal_of(folder, **flags):
    with pytest.raises(Refusal) as caught:
        plan_of(folder, **flags)
    return "\n".join(map(str, caught.value.faults))


def answer_of(folder, **flags):
    """Tokens and their logprobs, with the exact arithmetic that tests compare tightly."""
    flags = {"dtype": "float32"} | flags
    plan_of(folder, **flags)
    options = ShardOptions(folder=folder, rendezvous_file=folder / "rendezvous", **flags)
    return complete(start_engine(load_backend(Config.read(folder), options, lambda *_: None)), PROMPT, 3)
