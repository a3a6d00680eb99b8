"""Bad words over many steps, where a GPU's host has not yet seen the tokens that they depend on."""

import pytest
import torch
import transformers
from checkpoints import load_reference, random_ids, reference_logprobs, save_tiny
from driving import admit, launch, load_backend, load_cuda, start_engine

from text_gen.engine.messages import SAMPLE
from text_gen.sampling.types import SamplingParams

PROMPT = random_ids(6)
COUNT = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def case(folder):
    """Words of 1 to 4 tokens that each change what transformers generates, and its output without and with them."""
    model, words = load_reference(folder), []

    def generate():
        output = []
        for _ in range(COUNT):
            scores = reference_logprobs(model, PROMPT + output)[None, -1]
            if words:
                # An id that is in no word stands for the prompt, which does not count.
                scores = transformers.NoBadWordsLogitsProcessor(words)(torch.tensor([[-1, *output]]), scores)
            output.append(int(scores.argmax()))
        return output

    free = generate()
    for start, stop in [(0, 1), (1, 3), (2, 5), (3, 7)]:
        words.append(generate()[start:stop])
    return tuple(map(tuple, words)), free, generate()


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_steps_launched_ahead_avoid_the_words(folder, case, without_triton, kind):
    engine = start_engine(load_cuda(folder) if kind == "cuda" else load_backend(folder, kind))
    words, free, expected = case

    def generate(settings, output=()):
        """Beside a request that has no bad words."""
        length = len(PROMPT) + len(output)
        admissions = [admit(0, PROMPT), admit(1, [*PROMPT, *output], settings, len(PROMPT))]
        waits = [launch(engine, [(0, 0, len(PROMPT), SAMPLE), (1, 0, length, SAMPLE)], admissions)]
        for index in range(COUNT - len(output) - 1):
            waits.append(launch(engine, [(0, len(PROMPT) + index, 1, SAMPLE), (1, length + index, 1, SAMPLE)]))
        beside, own = zip(*(wait().tokens for wait in waits), strict=True)
        assert list(beside) == free[: len(beside)]
        return [*output, *own]

    assert generate(SamplingParams(bad_words=words)) == expected != free
    # Resumed in the middle of a word, as after a preemption.
    assert generate(SamplingParams(bad_words=words), expected[:5]) == expected
    assert generate(SamplingParams()) == free
