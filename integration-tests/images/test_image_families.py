"""Every family that takes images answers as transformers does, however the prompt is cut, split or interrupted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from harness import FAULTY, STAND_IN_GPU, Server, is_running
from pictures import as_url, draw
from PIL import Image, ImageDraw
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


def test_the_real_smolvlm_describes_a_picture_as_it_does_in_transformers():
    """The picture is wide, so that it makes only five tiles."""
    folder = find("HuggingFaceTB/SmolVLM-256M-Instruct").folder
    picture = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(picture).ellipse((320, 20, 480, 180), "red")
    messages = [("user", [picture, "What is in this picture?"])]
    expected = Reference(folder, transformers.AutoProcessor.from_pretrained(folder, backend="pil")).chat(
        messages, COUNT
    )
    print(expected.text)
    with Server(model=folder) as server:
        assert_answers(ask(server, *messages[0][1]), expected, tolerance=0.1)
    assert "red" in expected.text.lower()
