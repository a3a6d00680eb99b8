"""Rows of images in the native text models, against transformers' whole models."""

from itertools import groupby

import numpy as np
import pytest
import torch
from checkpoints import load_reference, random_ids
from driving import ALONE, arranged, describe, load_backend
from families import fields_of, marked
from interleaving import NEW_TOKENS, Output, Request, assert_close, interleave, start_pager
from pictures import draw
from proposing import make_backend, on_each_rank, use_quick_kernels
from vision_models import CASES, make_processor, save_vision_model

from text_gen.backends.draft import DraftModel
from text_gen.backends.loading import Loader
from text_gen.engine.images import Images
from text_gen.engine.messages import ImageInputs, ImageSpan

TEXT = Request(random_ids(50))


def save(folder, name):
    # The window is then shorter than an image.
    narrow = {"text_config": fields_of("gemma3")["text_config"] | {"sliding_window": 10}}
    return save_vision_model(folder, name, **narrow if name == "gemma3" else {})


def flat(features):
    return features.flatten(0, -2) if torch.is_tensor(features) else torch.cat([flat(part) for part in features])


@torch.no_grad()
def ask_transformers(folder, name):
    """A request with two images, one of which crosses position 256, what the engine needs for it, and the answer."""
    model, processor, written = load_reference(folder), make_processor(name), CASES[name].written

    def process(padding):
        text = f"See {written} and{'.' * padding}{written} Which?"
        return processor(text=[text], images=[[draw(56, 24, 0), draw(24, 40, 1)]], return_tensors="pt")

    token_id = processor.tokenizer.convert_tokens_to_ids(CASES[name].tokens["image_token"])
    inputs = process(max(262 - int((process(0)["input_ids"][0] == token_id).nonzero()[-1]), 0))
    prompt, encode, encoded = inputs["input_ids"][0].tolist(), model.model.get_image_features, []
    generated = model.generate(
        **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    model.model.get_image_features = lambda *args, **options: encoded.append(encode(*args, **options)) or encoded[0]
    logprobs = torch.cat([model(**inputs).logits[0, :-1], *generated.logits]).log_softmax(-1)
    tokens = generated.sequences[0, 1:]
    expected = Output(tokens[-NEW_TOKENS:].tolist(), logprobs[range(len(tokens)), tokens].tolist(), [])

    parts = [encoded[0].pooler_output, *(getattr(encoded[0], "deepstack_features", None) or [])]
    rows, positions = torch.cat([flat(part) for part in parts], 1), np.flatnonzero(np.array(prompt) == token_id)
    spans = [ImageSpan(int(positions[0]), int(positions[-1] + 1 - positions[0]))]
    if "image_grid_thw" in inputs:
        runs = [[at for _, at in run] for _, run in groupby(enumerate(positions.tolist()), lambda own: own[1] - own[0])]
        widths = (inputs["image_grid_thw"][:, 2] // 2).tolist()
        spans = [ImageSpan(run[0], len(run), width) for run, width in zip(runs, widths, strict=True)]
    by_position = dict(zip(positions.tolist(), rows.numpy(), strict=True))
    request = Request(prompt, 0, spans, by_position, describe(folder).has_bidirectional_images)
    return request, ImageInputs(token_id, rows.shape[1]), expected


@pytest.mark.parametrize("name", marked(CASES, {"qwen3_vl", "gemma3"}))
def test_images_give_the_logprobs_of_transformers_whatever_the_batch(tmp_path, name):
    request, inputs, expected = ask_transformers(save(tmp_path, name), name)
    assert request.is_bidirectional == (name in ("gemma3", "gemma4 bidirectional"))

    def start_rank(rank, group, dtype="float32", images=inputs):
        return start_pager(load_backend(tmp_path, "cpu", rank, group, dtype), rank, images=images)

    assert_close(on_each_rank(2, start_rank, lambda step: interleave(step, [TEXT, request], 0))[1], expected, 5e-4)
    for dtype in ("float32", "bfloat16"):
        step = start_rank(ALONE, None, dtype).step
        (alone,) = interleave(step, [request])
        if dtype == "float32":
            assert_close(alone, expected, 5e-4)
        # The text takes the slot that the images had.
        truths = [*interleave(start_rank(ALONE, None, dtype, None).step, [TEXT]), alone, alone]
        assert interleave(step, [TEXT, request, request], 1, truths) == truths


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_images_give_the_logprobs_of_transformers_on_the_torch_back_end(tmp_path, monkeypatch, name):
    use_quick_kernels(monkeypatch)
    request, inputs, expected = ask_transformers(save(tmp_path, name), name)
    (text,) = interleave(start_pager(load_backend(tmp_path), ALONE).step, [TEXT])

    def start_rank(rank, group):
        backend = make_backend("torch", own := describe(tmp_path, rank), Loader(own, arranged(tmp_path)), rank, group)
        return start_pager(backend, rank, images=inputs)

    truths = [text, expected, expected]
    outputs = on_each_rank(2, start_rank, lambda step: interleave(step, [TEXT, request, request], 0, truths))
    for output, truth in zip(outputs, truths, strict=True):
        assert_close(output, truth, 5e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["cpu", "torch"])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_draft_model_sees_no_image_and_changes_no_output(tmp_path, monkeypatch, name, kind):
    use_quick_kernels(monkeypatch)
    request, inputs, expected = ask_transformers(save(tmp_path, name), name)
    model, small = (DraftModel(own := describe(tmp_path), Loader(own, arranged(tmp_path))) for _ in range(2))
    step = start_pager(make_backend(kind, *model, ALONE, None, small), ALONE, images=inputs).step
    (output,) = interleave(step, [request], 0, [expected], lookahead=3)
    assert_close(output, expected, 5e-4)
    assert output.proposals


def test_positions_need_nothing_of_the_rows_before():
    """As after a hit in the prefix cache, or a preemption."""
    images = Images(2)
    images.admit(1, [ImageSpan(2, 6, 3), ImageSpan(9, 2, 1)])
    whole = [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 8, 9],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8, 9],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 8, 9],
    ]
    for start in range(13):
        batch = ([0, 1], [7, start], [1, 13 - start], [7, *range(start, 13)])
        positions = images.rope_positions(*(np.array(values, np.uint32) for values in batch))
        assert positions.tolist() == [[7, *axis[start:]] for axis in whole]
