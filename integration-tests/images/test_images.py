"""Images through each API, and what goes wrong around them, on a tiny Qwen3-VL."""

import io
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Server, is_running, wait_until
from pictures import as_file, as_url, draw
from PIL import ExifTags, Image
from showing import COUNT, ask, assert_answers, assert_generates, count_encoded, encoders
from vision_models import CASES, Reference, make_processor, save_vision_model

import text_gen

NAME = "qwen3_vl"
# Three quarters of the context.
MOST_TOKENS = 384


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp(NAME), NAME)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder, make_processor(NAME))


@pytest.fixture(scope="module")
def seeing(folder):
    with Server("--dtype", "float32", "--max-batch-prefill-tokens", 32, model=folder) as server:
        server.generate("Only text", max_new_tokens=1)
        assert encoders(server) == []
        yield server


def expect(reference, *parts):
    return reference.chat([("user", parts)], COUNT)


def test_a_chat_with_several_images_is_answered_as_by_transformers(seeing, reference):
    parts = ["Is ", draw(61, 45), " like ", draw(30, 70, 1), draw(20, 20, 2), "?"]
    assert_answers(ask(seeing, *parts), expect(reference, *parts))
    assert "libtorch" not in Path(f"/proc/{seeing.children()['shard 0']}/maps").read_text()


def test_responses_messages_and_markdown_give_the_same_answer(seeing, reference):
    picture = draw(50, 40, 3)
    url, expected = as_url(picture), expect(reference, picture, "What is it?")
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is it?"}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": COUNT, "temperature": 0}
    reply = seeing.client.post("/v1/responses", json=body).json()
    assert (reply["usage"]["input_tokens"], reply["output"][0]["content"][0]["text"]) == (
        len(expected.prompt),
        expected.text,
    )

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    body = {"model": "tgi", "messages": [{"role": "user", "content": parts}]}
    reply = seeing.client.post("/v1/messages", json=body | {"max_tokens": COUNT, "temperature": 0}).json()
    assert reply["content"][0]["text"] == expected.text
    assert seeing.client.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == len(expected.prompt)

    expected = reference.complete(f"See {CASES[NAME].written} now", [picture], COUNT)
    details = seeing.generate(f"See ![]({url}) now", max_new_tokens=COUNT, decoder_input_details=True)["details"]
    assert [token["id"] for token in details["prefill"]] == expected.prompt
    assert_generates(details, expected)


def test_a_stored_response_keeps_its_image(seeing, reference):
    picture, shared = draw(30, 30, 16), {"max_output_tokens": COUNT, "temperature": 0}
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": as_url(picture)}]}]
    first = seeing.client.post("/v1/responses", json=shared | {"input": items}).json()
    body = shared | {"input": "More", "previous_response_id": first["id"]}
    second = seeing.client.post("/v1/responses", json=body).json()
    said, added = (reply["output"][0]["content"][0]["text"] for reply in (first, second))
    expected = reference.chat([("user", [picture]), ("assistant", [said]), ("user", ["More"])], COUNT)
    assert (second["usage"]["input_tokens"], added) == (len(expected.prompt), expected.text)


def test_an_image_is_encoded_once_and_two_never_share_blocks(seeing, reference):
    """The two prompts have the very same tokens. Only their first block comes before the image."""
    one, other = ([40 * "x", draw(80, 80, seed), 40 * "y"] for seed in (4, 5))
    before, expected = count_encoded(seeing), expect(reference, *one)
    assert assert_answers(ask(seeing, *one), expected) == 0
    assert assert_answers(ask(seeing, *other), expect(reference, *other)) == 32
    assert assert_answers(ask(seeing, *one), expected) == (len(expected.prompt) - 1) // 32 * 32
    assert_answers(ask(seeing, "Again", one[1], one[1]), expect(reference, "Again", one[1], one[1]))
    assert count_encoded(seeing) == before + 2


def test_a_bad_image_fails_only_its_request(seeing, reference):
    good = draw(40, 40, 6)
    bad = {"cut short": as_file(good, "JPEG")[:700], "no known format": b"\1\2\3", "200 times": as_file(draw(402, 2))}
    with ThreadPoolExecutor(4) as pool:
        answer, *refusals = pool.map(lambda last: ask(seeing, good, last), ["Fine", *bad.values()])
    assert_answers(answer, expect(reference, good, "Fine"))
    for why, refusal in zip(bad, refusals, strict=True):
        assert refusal.status_code == 400 and "image 2 " in refusal.text and why in refusal.text


def test_a_photo_from_a_phone_is_turned_upright_and_scaled_down_to_fit(seeing, folder):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = draw(1500, 2000, 7)
    file = as_file(upright.rotate(90, expand=True), exif=exif, compress_level=1)
    smaller = make_processor(NAME, size={"shortest_edge": 16 * 16, "longest_edge": MOST_TOKENS * 8 * 8})
    assert_answers(ask(seeing, file), expect(Reference(folder, smaller), upright))


def test_files_as_people_send_them_are_answered_as_their_pixels_are(seeing, reference):
    picture, exif = draw(48, 32, 10), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cut_out = picture.convert("RGBA")
    cut_out.paste((9, 9, 9, 0), (0, 0, 24, 32))
    on_white = picture.copy()
    on_white.paste("white", (0, 0, 24, 32))
    lossy = [as_file(picture.convert(mode), "JPEG") for mode in ("L", "CMYK")] + [as_file(picture, "WEBP")]
    turned = as_file(picture.rotate(90, expand=True), "JPEG", exif=exif)
    shown = {file: Image.open(io.BytesIO(file)).convert("RGB") for file in (*lossy, turned)}
    shown[turned] = shown[turned].rotate(-90, expand=True)
    shown[as_file(cut_out)] = on_white
    shown[as_file(picture, "GIF", save_all=True, append_images=[draw(48, 32, 11)])] = picture
    for file, pixels in shown.items():
        assert_answers(ask(seeing, file), expect(reference, pixels))


def test_a_prompt_that_is_too_long_is_refused_before_the_tower_runs(seeing):
    before, refusal = count_encoded(seeing), ask(seeing, draw(150, 150, 12), draw(150, 150, 13))
    assert refusal.json()["error"]["code"] == "context_length_exceeded" and count_encoded(seeing) == before


def test_text_that_spells_the_image_token_stays_text(seeing):
    picture = draw(20, 20, 14)
    plain, spelled = (ask(seeing, picture, text).json()["usage"]["prompt_tokens"] for text in ("?", "?<|image_pad|>"))
    assert spelled == plain + len("<|image_pad|>")


def test_the_python_client_takes_a_path_bytes_or_a_picture(seeing, reference, tmp_path):
    picture, client = draw(30, 20, 15), text_gen.client(seeing.url)
    picture.save(path := tmp_path / "picture.png")
    expected = expect(reference, picture, picture, picture, "Alike?")
    arguments = {"images": [path, as_file(picture), picture], "max_new_tokens": COUNT, "do_sample": False}
    reply = client.chat("Alike?", **arguments)
    assert (reply.prompt_length, reply.generated_text) == (len(expected.prompt), expected.text)
    assert "".join(piece.generated_text for piece in client.stream("Alike?", **arguments)) == expected.text


@pytest.mark.thorough
def test_each_limit_is_named(folder):
    flags = "--max-images", 2, "--max-image-bytes", 2000, "--max-image-pixels", 10_000, "--max-image-tokens", 12
    with Server(*flags, model=folder) as server:
        past = {"--max-images": [draw(9, 9)] * 3, "--max-image-bytes": [as_file(draw(9, 9)) + bytes(2000)]}
        for flag, parts in (past | {"--max-image-pixels": [Image.new("1", (101, 100))]}).items():
            refusal = ask(server, *parts)
            assert refusal.status_code == 400 and flag in refusal.text
        one, two = (ask(server, *[Image.new("1", (100, 75))] * count).json()["usage"] for count in (1, 2))
        assert two["prompt_tokens"] - one["prompt_tokens"] == 12 + 2


@pytest.mark.thorough
def test_an_encoder_that_is_killed_with_an_image_open_is_replaced(seeing, reference):
    assert ask(seeing, draw(20, 20, 8)).status_code == 200
    (encoder,), picture = encoders(seeing), draw(40, 40, 9)
    encoder.suspend()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, seeing, picture)
        assert_answers(ask(seeing, "Text goes on"), expect(reference, "Text goes on"))
        assert not waiting.done()
        encoder.kill()
        assert_answers(waiting.result(), expect(reference, picture))
    assert seeing.metrics()["shard_restarts"] == 0


@pytest.mark.thorough
def test_a_shard_that_leaves_an_image_unanswered_is_replaced(folder):
    """The images are bad ones, which are refused without the seconds that importing torch takes."""
    with Server("--shard-call-timeout", 10, model=folder) as server:
        assert ask(server, b"\1").status_code == 400
        # The shard itself would wait much longer for it.
        encoders(server)[0].suspend()
        refusal = ask(server, b"\2")
        assert refusal.status_code == 400 and "no known format" in refusal.text
        server.wait_for_log("an image has had no answer for 10 s")


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_encoder_ends_with_the_launcher(folder, number):
    with Server("--max-image-pixels", 100, model=folder) as server:
        assert "it has 11 x 10 pixels, and --max-image-pixels is 100" in ask(server, draw(11, 10)).text
        (encoder,) = encoders(server)
        # So it cannot end by itself.
        encoder.suspend()
        server.process.send_signal(number)
        wait_until(lambda: not is_running(encoder.pid), "the encoder to end")


@pytest.mark.thorough
def test_a_checkpoint_without_its_processor_serves_text_and_refuses_images_by_name(tmp_path, reference):
    (save_vision_model(tmp_path, NAME) / "preprocessor_config.json").unlink()
    with Server("--dtype", "float32", model=tmp_path) as server:
        refusal = ask(server, draw(20, 20))
        assert refusal.status_code == 400 and "preprocessor_config.json" in refusal.text
        refusal = server.client.post("/generate", json={"inputs": f"![]({as_url(draw(20, 20))})"})
        assert refusal.status_code == 422 and "preprocessor_config.json" in refusal.text
        assert_answers(ask(server, "Text"), expect(reference, "Text"))
