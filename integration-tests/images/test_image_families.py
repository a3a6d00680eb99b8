"""Every family that takes images answers as transformers does, however the prompt is cut, split or interrupted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from harness import FAULTY, STAND_IN_GPU, Server, is_running
from peft_adapters import load_adapted, save_adapter
from pictures import as_url, draw
from PIL import Image, ImageDraw
from quantized_files import gptq, save_quantized
from safetensors.torch import load_file, save_file
from showing import COUNT, ask, assert_answers, assert_generates, chat_body, count_encoded, encoders
from vision_models import CASES, Reference, make_processor, save_vision_model

from text_gen.checkpoint.find import find

pytestmark = pytest.mark.thorough

WIDE, TALL, SMALL = draw(90, 30), draw(25, 80, 1), draw(20, 17, 2)
CHATS = [
    [("user", [WIDE, "What is it?"])],
    # The same tokens, with another image.
    [("user", [draw(90, 30, 3), "What is it?"])],
    [("user", ["Compare\n", TALL, SMALL, "\nboth."]), ("assistant", ["Alike."]), ("user", ["And ", WIDE, "?"])],
    [("user", ["No image here."])],
    # In Gemma, the last full block ends inside the image, where no hit may end.
    [("user", [44 * "x", WIDE])],
]


def assert_chats(server, reference):
    def post(chat):
        return server.client.post("/v1/chat/completions", json=chat_body(chat))

    expected = [reference.chat(chat, COUNT) for chat in CHATS]
    assert expected[0].prompt == expected[1].prompt
    assert expected[0].logprobs != pytest.approx(expected[1].logprobs, abs=0.01)
    with ThreadPoolExecutor(len(CHATS)) as pool:
        for response, own in zip(pool.map(post, CHATS), expected, strict=True):
            assert_answers(response, own)
    assert sum(assert_answers(post(chat), own) for chat, own in zip(CHATS, expected, strict=True)) > 0
    assert count_encoded(server) == 4


def chunk_flags(name):
    """A step must hold an image whose tokens attend to each other."""
    return ["--dtype", "float32", "--max-batch-prefill-tokens", 80 if name == "gemma4 bidirectional" else 32]


@pytest.mark.parametrize("name", CASES)
def test_chats_on_two_shards_and_a_replay(tmp_path, name):
    folder, kills = save_vision_model(tmp_path / "model", name), tmp_path / "kills"
    reference = Reference(folder, make_processor(name))
    # These two tokens have a shard killed, here after the prompt.
    fatal = reference.processor.tokenizer.decode([14]) * 2
    expected = reference.complete(f"{fatal}{CASES[name].written}and{CASES[name].written}", [TALL, WIDE], COUNT)
    kills.mkdir()
    (kills / "once").touch()
    env = FAULTY | {"KILLS": kills, "KILL_FROM": len(expected.prompt) + 1}
    with Server("--num-shard", 2, "--speculate", 0, *chunk_flags(name), model=folder, env=env) as server:
        assert_chats(server, reference)
        (encoder,) = encoders(server)
        reply = server.generate(f"{fatal}![]({as_url(TALL)})and![]({as_url(WIDE)})", max_new_tokens=COUNT, details=True)
        assert_generates(reply["details"], expected)
        assert server.metrics()["request_replays"] == 1 and count_encoded(server) == 4
        assert not is_running(encoder.pid)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4 bidirectional"])
def test_chats_on_a_stand_in_gpu(tmp_path, name):
    folder = save_vision_model(tmp_path, name)
    with Server(
        "--device", "cuda", "--cuda-graphs", "1,4", *chunk_flags(name), model=folder, env=STAND_IN_GPU
    ) as server:
        assert_chats(server, Reference(folder, make_processor(name)))


def add_mtp_head(folder):
    """Its block is the model's last one with attention."""
    tensors = load_file(path := folder / "model.safetensors")
    last = max(name.partition(".self_attn")[0] for name in tensors if ".self_attn" in name)
    head = {name.replace(last, "mtp.layers.0"): one.clone() for name, one in tensors.items() if name.startswith(last)}
    head |= {f"mtp.{name}.weight": torch.zeros(72) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    save_file(tensors | head | {"mtp.fc.weight": torch.eye(72).repeat(1, 2)}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "source"), [("qwen3_vl", "draft_model"), ("gemma3", "draft_model"), ("qwen3_5", "mtp")]
)
def test_drafts_change_no_answer(tmp_path, name, source):
    """As its own draft model, which sees no image, a model gets some drafts right. An untrained head may get none."""
    folder = save_vision_model(tmp_path, name)
    reference, flags = Reference(folder, make_processor(name)), chunk_flags(name)
    if source == "mtp":
        add_mtp_head(folder)
    else:
        flags += ["--draft-model", folder]
    with Server(*flags, model=folder, env=FAULTY | {"STEADY_CLOCK": 1}) as server:
        assert server.client.get("/info").json()["draft_source"] == source
        for chat in CHATS[:3]:
            answer = server.client.post("/v1/chat/completions", json=chat_body(chat, 40))
            assert_answers(answer, reference.chat(chat, 40))
        metrics = server.metrics()
    assert metrics["spec_decode_num_accepted_tokens"] < metrics["spec_decode_num_draft_tokens"]
    assert metrics["spec_decode_num_accepted_tokens"] > 0 or source == "mtp"


def test_a_checkpoint_whose_tower_and_text_model_are_quantized(tmp_path):
    original = save_vision_model(tmp_path / "model", "qwen3_vl")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False}
    writers = {r"visual.*attn\.(qkv|proj)$|self_attn\.[qkv]_proj$": gptq(group=-1)}
    packed, widened = save_quantized(original, tmp_path, settings, writers)
    with Server(*chunk_flags("qwen3_vl"), model=packed) as server:
        assert_chats(server, Reference(widened, make_processor("qwen3_vl")))


def test_an_adapter_on_the_text_model_sees_the_images(tmp_path):
    folder = save_vision_model(tmp_path / "model", "gemma3")
    adapter = save_adapter(tmp_path / "adapter", folder, target_modules=r".*language_model.*\.[qv]_proj")
    reference = Reference(folder, make_processor("gemma3"))
    plain, reference.model = reference.chat(CHATS[2], COUNT), load_adapted(folder, adapter)
    adapted = reference.chat(CHATS[2], COUNT)
    assert adapted.logprobs != pytest.approx(plain.logprobs, abs=0.01)
    with Server("--lora-adapters", f"own={adapter}", *chunk_flags("gemma3"), model=folder) as server:
        for model, expected in (("own", adapted), ("tgi", plain)):
            body = chat_body(CHATS[2]) | {"model": model}
            assert assert_answers(server.client.post("/v1/chat/completions", json=body), expected) == 0
        assert count_encoded(server) == 3


def test_an_image_whose_tokens_attend_to_each_other_must_fit_a_step(tmp_path):
    with Server("--max-batch-prefill-tokens", 32, model=save_vision_model(tmp_path, "gemma4 bidirectional")) as server:
        refusal = ask(server, WIDE)
        assert refusal.status_code == 400 and "Raise --max-batch-prefill-tokens" in refusal.text
        assert count_encoded(server) == 0


def test_the_real_smolvlm_describes_a_picture_as_it_does_in_transformers():
    """The picture is wide, so that it makes only five tiles."""
    folder = find("HuggingFaceTB/SmolVLM-256M-Instruct").folder
    picture = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(picture).ellipse((320, 20, 480, 180), "red")
    messages = [("user", [picture, "What is in this picture?"])]
    expected = Reference(folder, transformers.AutoProcessor.from_pretrained(folder, backend="pil")).chat(messages, 4)
    with Server(model=folder) as server:
        assert_answers(server.client.post("/v1/chat/completions", json=chat_body(messages, 4)), expected, tolerance=0.1)
    assert expected.text.strip() == "A red circle."
