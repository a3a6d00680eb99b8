"""The text and the rows that stand for an image are those of transformers, from only the tower's tensors."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from checkpoints import edit_json, load_reference, save_tiny
from families import marked, save_case
from pictures import draw
from safetensors.torch import load_file, save_file
from vision_models import CASES, make_processor, save_vision_model

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import read_tensors
from text_gen.errors import Failure
from text_gen.options import ModelOptions
from text_gen.vision.families import FAMILIES
from text_gen.vision.messages import NotEncoded
from text_gen.vision.model import Embedder, Processor
from text_gen.vision.support import find_tower

# One of each processor.
QUICK = {"idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"}
SIZES = [(61, 45), (30, 100), (200, 200), (1, 1), (3, 2), (90, 3)]
PICTURE = draw(*SIZES[0])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_vision_model(tmp_path_factory.mktemp("model"), name))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "copy")


def tower_of(folder, **options):
    return find_tower(Config.read(folder), read_tensors(folder), ModelOptions(**options))


def load(folder):
    processor = Processor(tower := tower_of(folder))
    return processor, Embedder(tower, processor.config, "cpu", "float32", lambda: None)


def rows_of(folder):
    processor, embedder = load(folder)
    return embedder.embed(processor.process(PICTURE)[1])


def edit_tensors(folder, change):
    save_file(change(load_file(path := folder / "model.safetensors")), path, {"format": "pt"})


def test_every_family_has_a_case():
    assert {name.split()[0] for name in CASES} == FAMILIES.keys()


@pytest.mark.parametrize("name", marked(CASES, QUICK))
def test_the_tokens_and_rows_are_those_that_transformers_gives_its_text_model(saved, name):
    tower, (processor, embedder) = tower_of(saved(name)), load(saved(name))
    theirs, model, given = make_processor(name), load_reference(saved(name)), {}
    model.get_decoder().register_forward_pre_hook(lambda _, __, inputs: given.update(inputs), with_kwargs=True)
    placeholder, before, after = tower.family.markers(tower.tokens)
    assert before + placeholder + after == CASES[name].written
    for picture in (draw(*size) for size in SIZES):
        # Twice, since transformers' Mistral 3 fails on one tiny image.
        expected = theirs(text=[CASES[name].written] * 2, images=[[picture]] * 2, return_tensors="pt")
        encoded, inputs = processor.process(picture)
        assert processor.process(picture, only_tokens=True)[0] == encoded
        assert theirs.tokenizer.encode(before + encoded.replacement + after) == expected["input_ids"][0].tolist()
        with torch.no_grad():
            model(**expected)
        rows = given["inputs_embeds"][expected["input_ids"] == tower.token_id]
        rows = torch.cat([rows, *(given.get("deepstack_visual_embeds") or ())], dim=-1).chunk(2)[0]
        assert rows.shape == (encoded.rows, 72 * (1 + tower.deepstack_features))
        np.testing.assert_allclose(embedder.embed(inputs), rows, atol=2e-5)
        grid = expected.get("image_grid_thw")
        assert encoded.grid_width == (0 if grid is None else grid[0, 2] // 2)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "mistral3"])
def test_only_an_image_past_the_limit_is_scaled_down(saved, name):
    tower = tower_of(saved(name))
    for picture in (draw(400, 300), draw(90, 300)):
        whole = Processor(tower).process(picture)[0]
        assert Processor(replace(tower, most_rows=whole.rows + 20)).process(picture)[0] == whole
        for most in (whole.rows - 1, 33):
            assert most // 3 <= Processor(replace(tower, most_rows=most)).process(picture)[0].rows <= most


# What transformers 4 wrote beside the settings of a fast processor.
UNSET = dict.fromkeys(["crop_size", "device", "do_center_crop", "do_pad", "input_data_format", "return_tensors"])
UNSET |= {"data_format": "channels_first", "default_to_square": True}
QWEN = {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
PIXTRAL = {"vision_config": {"patch_size": 14, "image_size": 1540}}


@pytest.mark.parametrize(
    ("model_type", "fields", "settings", "rows"),
    [
        (
            "smolvlm",
            {"vision_config": {"image_size": 512, "patch_size": 16}, "scale_factor": 4},
            {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}, "video_sampling": {"fps": 1}},
            (4 * 3 + 1) * 64,
        ),
        ("qwen3_vl", {"vision_config": {"model_type": "qwen3_vl"}}, QWEN, 32 * 24),
        ("qwen3_5", {}, QWEN | UNSET | {"min_pixels": None, "max_pixels": 512 * 384}, 16 * 12),
        ("gemma3", {}, {"size": {"height": 896, "width": 896}, "do_convert_rgb": None, "do_pan_and_scan": None}, 256),
        ("gemma4", {}, {"image_seq_length": 280, "size": {"height": 224, "width": 224}}, 19 * 14),
        ("mistral3", PIXTRAL, UNSET | {"patch_size": 14, "size": {"longest_edge": 1540}}, 37 * 28),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_as_they_are_published_are_read_from_either_file(tmp_path, model_type, fields, settings, rows):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "vision_config": {}} | fields))
    settings = settings | {"image_processor_type": "AnyFast", "processor_class": "Any"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    (tmp_path / "processor_config.json").write_text(json.dumps({"processor_class": "Any"}))
    tower = find_tower(Config.read(tmp_path), None, ModelOptions())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": "outranked"}))
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert find_tower(Config.read(tmp_path), None, ModelOptions()) == tower
    assert Processor(tower).process(draw(1024, 768))[0].rows == rows


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma3", "mistral3"])
@pytest.mark.parametrize("prefix", ["model.", "_orig_mod.model.", ""])
def test_the_tower_is_found_in_each_layout_and_needs_no_text_model(saved, copied, name, prefix):
    """SigLIP's tensors are published under one more name, `vision_model`."""
    inner = "vision_tower.vision_model." if (name, prefix) == ("gemma3", "") else "vision_tower."
    state = load_reference(folder := copied(name)).model.state_dict()
    tensors = {prefix + key.replace("vision_tower.", inner): one for key, one in state.items() if "language" not in key}
    edit_tensors(folder, lambda _: tensors)
    assert np.array_equal(rows_of(folder), rows_of(saved(name)))


@pytest.mark.parametrize("quantized", ["language_model", "visual"])
def test_a_tower_is_read_beside_quantized_layers_or_with_its_own(saved, copied, quantized):
    folder, tensors = copied("qwen3_vl"), load_file(saved("qwen3_vl") / "model.safetensors")
    chosen = [name for name in tensors if quantized in name and ".mlp." in name and name.endswith("weight")]
    codes = {name: (tensors[name] * 4).to(torch.float8_e4m3fn) for name in chosen}
    edit_tensors(folder, lambda own: own | {name: codes[name].float() / 4 for name in chosen})
    expected = rows_of(folder)
    edit_tensors(folder, lambda own: own | codes | {f"{name}_scale_inv": torch.full((1, 1), 0.25) for name in chosen})
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert chosen and np.array_equal(rows_of(folder), expected)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"depth": 4}, "`visual.blocks.3.attn.proj.bias` is missing"),
        ({"depth": 2}, "`visual.blocks.2.attn.proj.bias` has no place"),
        ({"intermediate_size": 9}, r"linear_fc1.bias` has shape \[8\], not \[9\]"),
    ],
)
def test_a_tower_that_does_not_fit_its_config_is_never_filled_with_random_values(copied, change, fault):
    path = copied("qwen3_vl") / "config.json"
    edit_json(path, vision_config=json.loads(path.read_text())["vision_config"] | change)
    with pytest.raises(Failure, match=fault):
        load(path.parent)


def test_values_that_are_not_finite_are_refused(copied):
    edit_tensors(folder := copied("idefics3"), lambda own: {name: one * torch.inf for name, one in own.items()})
    with pytest.raises(NotEncoded, match="NaN or infinity"):
        rows_of(folder)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"image_mean": ["n/a", 0.5, 0.5]}, "n/a"),
        ({"image_mean": [None, 0.5, 0.5]}, "NaN or infinity"),
        ({"patch_size": "4"}, "str"),
    ],
)
def test_faulty_settings_are_blamed_on_their_file_and_not_on_an_image(copied, change, why):
    edit_json((folder := copied("qwen3_vl")) / "preprocessor_config.json", **change)
    with pytest.raises(Failure, match=f"preprocessor_config.json.*{why}"):
        Processor(tower_of(folder))


def test_settings_as_an_editor_saves_them_are_read(saved, copied):
    folder = copied("qwen3_vl")
    for path in folder.glob("*config.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert np.array_equal(rows_of(folder), rows_of(saved("qwen3_vl")))


def test_the_tokenizers_settings_may_name_other_tokens(copied):
    edit_json((folder := copied("gemma3")) / "tokenizer_config.json", boi_token={"content": "<photo>"})
    assert Processor(tower_of(folder)).process(PICTURE)[0].replacement.startswith("\n\n<photo><image_soft_token>")


def test_a_checkpoint_that_takes_no_images_says_why(copied, tmp_path):
    folder = copied("qwen3_vl")
    assert "--max-images 0" in tower_of(folder, max_images=0).reason
    edit_tensors(folder, lambda own: {name: one for name, one in own.items() if "visual" not in name})
    assert "no tensors of `visual`" in tower_of(folder).reason
    (folder / "preprocessor_config.json").write_text("{")
    assert tower_of(folder).reason.startswith("preprocessor_config.json is not valid JSON")
    (folder / "preprocessor_config.json").unlink()
    assert "no settings for an image processor, in preprocessor_config.json" in tower_of(folder).reason
    assert "the type `llava`" in tower_of(save_case(tmp_path / "llava", "llava")).reason
    assert tower_of(save_tiny(tmp_path / "text")).reason == "it has no vision tower"
