"""The playground in a real browser. Needs Chromium on the PATH, or named by CHROMIUM, and the package playwright.

Screenshots go to the folder that SCREENSHOTS names, or else to pytest's own.
"""

import base64
import contextlib
import io
import json
import math
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from checkpoints import save_tiny
from harness import DEADLINE_SECONDS, SMOL, Server, wait_until
from peft_adapters import save_adapter
from pictures import as_file, as_url, draw
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright
from vision_models import save_vision_model

KEY = "open $esame"
# The browser takes it for this machine, but unlike localhost it is not a secure origin.
HOST = "playground.test"
PREFIX = "/team/llm"
QUESTION = "What is the capital of France?"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp; <script>alert(2)</script>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def smol(smol_folder, tmp_path_factory):
    """The real model, which is made to think when the system message says so."""
    config = json.loads((smol_folder / "tokenizer_config.json").read_text())
    config["chat_template"] += "{% if messages[0].content == 'Think.' %}<think>{% endif %}"
    path = tmp_path_factory.mktemp("config") / "tokenizer_config.json"
    path.write_text(json.dumps(config))
    with Server("--tokenizer-config-path", path, model=SMOL) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A model with no chat template and a small context, behind a key."""
    with Server("--api-key", KEY, "--max-total-tokens", 64, model=save_tiny(tmp_path_factory.mktemp("tiny"))) as server:
        yield server


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = save_vision_model(tmp_path_factory.mktemp("seeing"), "qwen3_vl")
    with Server("--max-image-bytes", 200_000, model=folder) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install Chromium, as with `apt install chromium`, or name it with CHROMIUM"
    rules = f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[rules, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    """Fails its test on a script's error, a breach of the page's policy, or an alert."""
    faults = []
    with browser.new_context(viewport={"width": 1200, "height": 760}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture
def shoot(page, tmp_path):
    return lambda name: page.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path)) / f"{name}.png")


def visit(page, url, path="/playground", key=None, **settings):
    page.goto(url + path)
    if key:
        page.get_by_label("API key").fill(key)
    expect(page.locator("#model.ready")).to_be_visible()
    for name, value in ({"temperature": 0, "max_tokens": 24} | settings).items():
        page.locator(f"[name={name}]").fill(str(value))


def ask(page, text):
    """The body that the page sent, and the answer once it has ended."""
    page.locator("#prompt").fill(text)
    with page.expect_request("**/completions") as sent:
        page.get_by_role("button", name="Send").click()
    answer = page.locator(".answer:visible").last
    expect(answer).to_have_attribute("aria-busy", "false", timeout=DEADLINE_SECONDS * 1000)
    return sent.value.post_data_json, answer


def whole(server, body):
    """The server's own answer to that body."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return server.client.post(path, json=body | {"stream": False}).raise_for_status().json()


def script(page, *events):
    """Stands in for the server, for streams that a small model cannot be made to give."""
    body = "".join(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n" for event in events)
    page.route("**/completions", lambda route: route.fulfill(content_type="text/event-stream", body=body), times=1)


def chunk(token, probability=1.0, **delta):
    position = {"token": token, "logprob": math.log(probability), "top_logprobs": []}
    return {"choices": [{"delta": delta, "logprobs": {"content": [position]}}]}


def tints(answer):
    return answer.locator("[data-doubt]").evaluate_all("all => all.map(one => [one.textContent, +one.dataset.doubt])")


def test_a_chat_sends_its_settings_and_history_and_shows_what_the_server_says(page, smol):
    settings = {"temperature": 0.8, "max_tokens": 30, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "seed": 7}
    settings |= {"repetition_penalty": 1.1, "frequency_penalty": -0.1}
    visit(page, smol.url, **settings)
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Stop strings").fill("\\n\\n\nUser:")
    body, answer = ask(page, QUESTION)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    assert body == settings | {"messages": messages, "stop": ["\n\n", "User:"], "stream": True}
    reply = whole(smol, body)
    message, count = reply["choices"][0]["message"], reply["usage"]["completion_tokens"]
    assert answer.locator(".text").text_content() == message["content"]
    first, rate, tokens, _ = answer.locator(".figures span").all_text_contents()
    assert re.fullmatch(r"[1-9]\d* ms to first token", first) and float(rate.removesuffix(" tokens/s")) > 0
    assert tokens == f"{count} tokens"

    assert ask(page, "And of Italy?")[0]["messages"][:-1] == [*messages, message]
    page.get_by_role("button", name="Clear").click()
    assert ask(page, QUESTION)[0]["messages"] == messages


def test_by_keyboard_alone_a_stream_is_begun_and_stopped_and_every_control_is_reached(page, smol):
    visit(page, smol.url, max_tokens="")
    controls = page.locator("a, summary, button, textarea, input:not([type=radio]), :checked").filter(visible=True)
    page.evaluate("window.reached = new Set(); addEventListener('focusin', event => reached.add(event.target))")
    for _ in range(2 * controls.count()):
        page.keyboard.press("Tab")
    assert controls.evaluate_all("all => all.filter(one => !reached.has(one)).map(one => one.outerHTML)") == []

    page.get_by_label("Chat", exact=True).first.focus()
    page.keyboard.press("ArrowRight")
    page.get_by_label("Prompt").focus()
    page.keyboard.type("1, 2, 3, 4, 5, 6,")
    for stop in [lambda: page.keyboard.press("Escape"), page.get_by_role("button", name="Stop").click]:
        dropped = smol.metrics()['request_failure{err="dropped"}']
        page.keyboard.press("Control+Enter")
        expect(page.locator(".answer[aria-busy=true] .text")).to_contain_text("7, 8,")
        stop()
        expect(page.locator(".figures").last).to_contain_text("stopped")
        expect(page.get_by_label("Prompt")).to_be_focused()
        wait_until(lambda was=dropped: smol.metrics()['request_failure{err="dropped"}'] > was, "the cancel")
    expect(page.locator(".error:visible")).to_have_count(0)


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_each_token_has_the_tint_of_its_logprob_also_when_a_stop_string_holds_text_back(page, smol, mode, shoot):
    visit(page, smol.url, max_tokens=40)
    page.get_by_role("radio", name=mode).check()
    assert tints(ask(page, "Tides are")[1]) == []
    page.get_by_label("Tint tokens").check()
    page.get_by_label("Stop strings").fill("e zzz")
    body, answer = ask(page, "The moon is")
    logprobs = whole(smol, body)["choices"][0]["logprobs"]
    if mode == "Chat":
        tokens = [(position["token"], position["logprob"]) for position in logprobs["content"]]
    else:
        tokens = list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))
    doubts = [(text, sum(math.exp(logprob) < least for least in (0.8, 0.5, 0.2, 0.05))) for text, logprob in tokens]
    expected = [(letter, doubt) for text, doubt in doubts if text != "<|im_end|>" for letter in text]
    assert [(letter, doubt) for text, doubt in tints(answer) for letter in text] == expected
    assert len({doubt for _, doubt in expected}) > 2

    page.mouse.move(0, 0)
    answer.press("ArrowRight")
    expect(answer.locator(".odds strong")).to_contain_text(f"logprob {tokens[0][1]:.2f}")
    shoot(f"tinted-{mode.lower()}")


def test_markup_from_the_user_the_model_and_an_error_stays_text(page, smol):
    def compel(route):
        grammar = {"type": "regex", "value": MARKUP.replace("(", r"\(").replace(")", r"\)")}
        route.continue_(post_data=route.request.post_data_json | {"response_format": grammar})

    visit(page, smol.url, max_tokens=100)
    page.route("**/completions", compel)
    for is_tinted in [False, True]:
        page.get_by_label("Tint tokens").set_checked(is_tinted)
        assert ask(page, MARKUP)[1].locator(".text").text_content() == MARKUP
    script(page, chunk(MARKUP, reasoning_content=MARKUP), {"error": {"message": MARKUP}})
    answer = ask(page, MARKUP)[1]
    assert answer.locator(".reasoning p, .error").all_text_contents() == [MARKUP] * 2
    assert page.locator(".question").all_text_contents() == [MARKUP] * 3
    expect(page.locator("main :is(img, b, script)")).to_have_count(0)


def test_reasoning_stands_apart_and_is_not_sent_back(page, smol, shoot):
    visit(page, smol.url)
    page.get_by_label("System message").fill("Think.")
    body, answer = ask(page, QUESTION)
    thought = whole(smol, body)["choices"][0]["message"]["reasoning_content"]
    expect(answer.locator(".reasoning p")).to_have_text(thought, use_inner_text=True)

    # The tags are dropped, and a character may take two tokens.
    thinking = [chunk("<think>"), chunk("Hm", 0.6, reasoning_content="Hm"), chunk("</think>", 0.01)]
    script(page, *thinking, chunk("think", content="think"), chunk("", 0.5), chunk("é", 0.5, content="é"), "[DONE]")
    assert tints(ask(page, "Go on.")[1]) == [["Hm", 1], ["think", 0], ["é", 2]]
    shoot("reasoning")
    assert ask(page, "More.")[0]["messages"][-2] == {"role": "assistant", "content": "thinké"}


def test_a_refused_message_comes_back_and_a_broken_stream_says_so(page, smol, shoot):
    visit(page, smol.url, repetition_penalty=0)
    expect(ask(page, QUESTION)[1].get_by_role("alert")).to_contain_text("`repetition_penalty` must")
    expect(page.locator("#prompt")).to_have_value(QUESTION)
    shoot("refused")
    page.locator("[name=repetition_penalty]").fill("")
    script(page, chunk("Par", content="Par"))
    body, answer = ask(page, QUESTION)
    assert len(body["messages"]) == 1
    expect(page.get_by_role("alert")).to_have_text("The connection closed before the answer ended.")
    expect(answer.locator(".text")).to_have_text("Par")
    page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    expect(ask(page, QUESTION)[1].get_by_role("alert")).to_contain_text("status 502")


def test_the_page_waits_for_a_model_that_is_loading(page, smol):
    page.route("**/info", lambda route: route.fulfill(status=503, json={"error": "It is loading"}), times=1)
    page.goto(f"{smol.url}/playground")
    expect(page.get_by_role("status")).to_have_text("It is loading")
    expect(page.get_by_role("status")).to_contain_text(SMOL)


def test_a_model_with_no_template_opens_on_completions_and_the_key_is_asked_for(page, guarded, shoot):
    page.goto(f"{guarded.url}/playground")
    expect(page.get_by_role("status")).to_contain_text("API key")
    expect(ask(page, "w1 w2")[1].get_by_role("alert")).to_contain_text("API key")
    expect(page.get_by_label("API key")).to_be_focused()
    # No header can hold this one, which must not pass for a server that is down.
    page.keyboard.insert_text("€")
    expect(ask(page, "w1 w2")[1].get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill(KEY)
    expect(page.get_by_role("radio", name="Chat")).to_be_disabled()
    expect(page.get_by_text("no working chat template")).to_be_visible()
    shoot("no-template")
    expect(ask(page, "w1 w2")[1].locator(".figures")).to_contain_text("62 tokens")
    assert page.context.storage_state() == {"cookies": [], "origins": []}


@pytest.mark.parametrize(("host", "is_secure"), [("127.0.0.1", True), (HOST, False)])
def test_the_copied_command_sends_the_same_request_from_a_shell(page, guarded, host, is_secure, tmp_path, shoot):
    visit(page, guarded.url.replace("127.0.0.1", host), key=KEY, max_tokens=3)
    assert page.evaluate("isSecureContext") == is_secure
    body, answer = ask(page, f"w1 it's '\\'' \"$HOME\" `touch a` $(touch b) !! \\ é\n{host} w2")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("dialog", name="Copied")).to_be_visible()
    shoot("curl")
    page.keyboard.press("Escape")
    page.get_by_label("Prompt").clear()
    page.keyboard.press("Control+V")
    command = page.get_by_label("Prompt").input_value()
    assert KEY not in command

    def run(curl):
        line, env = f'curl() {{ {curl} "$@"; }}\n{command}', os.environ | {"API_KEY": KEY}
        return subprocess.check_output(["sh", "-c", line], cwd=tmp_path, env=env, text=True, timeout=DEADLINE_SECONDS)

    assert json.loads(run(r"printf '%s\n'").splitlines()[-1]) == body
    events = re.findall(r"data: (\{.*)", run("command curl -sS --noproxy '*' --connect-to ::127.0.0.1:"))
    text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
    assert text and answer.locator(".text").text_content() == body["prompt"] + text


@contextlib.contextmanager
def behind_prefix(server):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path = self.path.removeprefix(PREFIX)
            reply = server.client.request(self.command, path, content=body, headers=dict(self.headers))
            self.send_response(reply.status_code)
            for name in reply.headers.keys() & {"content-type", "content-security-policy", "location"}:
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        finally:
            proxy.shutdown()


def test_behind_a_prefix_every_request_stays_under_it(page, smol):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    with behind_prefix(smol) as url:
        visit(page, url, "/playground/")
        expect(ask(page, QUESTION)[1]).to_contain_text("Paris")
    assert all(one.startswith(f"{url}/") for one in urls)
    page.get_by_role("button", name="Copy as curl").click()
    command = page.get_by_label("curl command").input_value()
    assert f"'{url}/v1/chat/completions'" in command and QUESTION in command


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_wide_and_narrow_screens(page, smol, scheme, shoot):
    page.emulate_media(color_scheme=scheme)
    visit(page, smol.url, max_tokens=60)
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red > 128) == (scheme == "light")
    ask(page, QUESTION)
    page.get_by_label("Tint tokens").check()
    ask(page, "Why does the sea have tides?")
    shoot(f"wide-{scheme}")

    page.set_viewport_size({"width": 320, "height": 640})
    expect(page.get_by_label("Temperature")).to_be_hidden()
    expect(ask(page, f"Say {'a' * 60}")[1].locator(".figures")).to_be_in_viewport()
    for name in [f"narrow-{scheme}", f"narrow-settings-{scheme}"]:
        shoot(name)
        assert page.locator("html, #scroller, #settings").evaluate_all(
            "all => all.every(one => one.scrollWidth <= 320)"
        )
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
        expect(page.locator(".odds").last).to_be_in_viewport()
        page.get_by_text("Settings", exact=True).click()


def test_an_adapter_is_chosen_by_its_name(page, guarded, tiny, tmp_path):
    visit(page, guarded.url, key=KEY)
    expect(page.get_by_label("Adapter")).to_be_hidden()
    name = "<b>two  spaces</b>"
    with Server("--lora-adapters", f"{name}={save_adapter(tmp_path, tiny)}", model=tiny) as server:
        visit(page, server.url)
        texts = []
        for index, model in [(1, name), (0, None)]:
            page.get_by_label("Adapter").select_option(index=index)
            body, answer = ask(page, "w1 w2")
            texts.append(answer.locator(".text").text_content())
            assert body.get("model") == model and texts[-1] == "w1 w2" + whole(server, body)["choices"][0]["text"]
        assert texts[0] != texts[1]


def upload(name, data, kind="image/png"):
    return {"name": name, "mimeType": kind, "buffer": data}


def pick(page, *files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add picture").click()
    chooser.value.set_files(files)


def paste(page, data):
    """Through the browser's own clipboard, which writes the file anew."""
    page.context.grant_permissions(["clipboard-write"])
    item = "new ClipboardItem({'image/png': new Blob([new Uint8Array(bytes)], {type: 'image/png'})})"
    page.locator("#prompt").focus()
    page.evaluate(f"bytes => navigator.clipboard.write([{item}])", list(data))
    page.keyboard.press("Control+V")


def drop(page, name, data):
    transfer = page.evaluate_handle("new DataTransfer()")
    add = "(it, [name, bytes]) => it.items.add(new File([new Uint8Array(bytes)], name, {type: 'image/png'}))"
    transfer.evaluate(add, [name, list(data)])
    page.dispatch_event("#chat", "drop", {"dataTransfer": transfer})


def image_part(picture):
    return {"type": "image_url", "image_url": {"url": as_url(picture)}}


def test_pictures_are_picked_dropped_pasted_and_removed_and_stay_in_the_chat(page, seeing, shoot):
    picked, removed, dropped, pasted = (draw(30, 20, seed) for seed in range(4))
    visit(page, seeing.url, max_tokens=4)
    pick(page, upload(MARKUP.replace("/", ""), as_file(picked)), upload("removed.png", as_file(removed)))
    drop(page, "dropped.png", as_file(dropped))
    paste(page, as_file(pasted))
    expect(page.locator("#pictures img")).to_have_count(4)
    page.set_viewport_size({"width": 320, "height": 640})
    shoot("narrow-pictures")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.get_by_role("button", name="Remove removed.png").click()
    body, answer = ask(page, "Which?")
    *files, last, words = body["messages"][0]["content"]
    assert (files, words) == ([image_part(picked), image_part(dropped)], {"type": "text", "text": "Which?"})
    sent = Image.open(io.BytesIO(base64.b64decode(last["image_url"]["url"].partition(",")[2])))
    assert sent.convert("RGB").tobytes() == pasted.tobytes()
    assert answer.locator(".text").text_content() == whole(seeing, body)["choices"][0]["message"]["content"]
    assert page.locator(".question img").evaluate_all("all => all.map(one => one.naturalWidth)") == [30] * 3

    pick(page, upload("removed.png", as_file(removed)))
    expect(page.locator("#pictures img")).to_have_count(1)
    first, _, second = ask(page, "")[0]["messages"]
    assert (first, second["content"]) == (body["messages"][0], [image_part(removed)])


def test_a_file_that_cannot_be_used_says_why_and_loses_no_message(page, seeing, smol):
    visit(page, seeing.url)
    pick(page, upload("notes.txt", b"a", "text/plain"), upload("huge.png", bytes(200_001)), upload("bad.png", b"a"))
    notice = "notes.txt was not added. It is not a picture. huge.png was not added. It has more than 200000 bytes."
    expect(page.get_by_role("alert")).to_have_text(notice)
    expect(ask(page, QUESTION)[1].get_by_role("alert")).to_contain_text("image 1 cannot be used")
    expect(page.get_by_role("button", name="Remove bad.png")).to_be_visible()
    expect(page.locator("#prompt")).to_have_value(QUESTION)

    visit(page, smol.url)
    expect(page.get_by_role("button", name="Add picture")).to_be_hidden()
    drop(page, "a.png", as_file(draw(9, 9)))
    expect(page.get_by_role("alert")).to_contain_text("takes no pictures")


def test_the_copied_command_holds_a_picture_that_is_too_long_for_an_argument(page, seeing):
    visit(page, seeing.url, max_tokens=2)
    pick(page, upload("large.png", as_file(draw(30, 20)) + bytes(150_000)))
    expect(page.locator("#pictures img")).to_have_count(1)
    body, _ = ask(page, "it's $HOME `id`\nEND")
    page.get_by_role("button", name="Copy as curl").click()
    command = page.get_by_label("curl command").input_value()

    def run(curl):
        return subprocess.check_output(
            "sh", input=f"curl() {{ {curl}; }}\n{command}", text=True, timeout=DEADLINE_SECONDS
        )

    assert json.loads(run("cat")) == body
    assert run("command curl -sS --noproxy '*' \"$@\"").strip().endswith("[DONE]")


def draw_a_house():
    """Drawn large and then scaled down, which smooths its edges."""
    picture = Image.new("RGB", (1600, 800), "#8fd0f7")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((1280, 70, 1480, 270), "#ffd93b")
    pen.rectangle((0, 600, 1600, 800), "#5cb85c")
    pen.rectangle((600, 350, 1040, 660), "#fff4dc")
    pen.polygon([(550, 350), (820, 140), (1090, 350)], "#c8372d")
    pen.rectangle((770, 480, 870, 660), "#7a4a21")
    for left in (640, 910):
        pen.rectangle((left, 420, left + 90, 510), "#3f7fc4", "white", 8)
    pen.rectangle((250, 450, 300, 670), "#7a4a21")
    for left, top in [(130, 310), (240, 310), (185, 210)]:
        pen.ellipse((left, top, left + 180, top + 180), "#24793a")
    return picture.reduce(2)


def test_the_real_smolvlm_describes_a_pasted_picture(page, shoot):
    """In one tile, since nine take about a minute on two busy cores."""
    page.set_viewport_size({"width": 1200, "height": 880})
    with Server("--max-image-tokens", 64, model="HuggingFaceTB/SmolVLM-256M-Instruct") as server:
        visit(page, server.url, max_tokens=100)
        paste(page, as_file(draw_a_house()))
        expect(page.locator("#pictures img")).to_have_count(1)
        text = ask(page, "Describe this picture briefly.")[1].locator(".text").text_content()
        print(text)
        assert "house" in text.lower()
        colour = ask(page, "What colour is the roof?")[1].locator(".text").text_content()
        assert "red" in colour.lower() and server.metrics()["image_encode_duration_count"] == 1
        shoot("playground")
