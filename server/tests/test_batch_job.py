"""`run-batch` against a stand-in server, which answers a prompt with that prompt in capitals."""

import fcntl
import json
import os
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from text_gen.batch import lines, progress, sender
from text_gen.batch.job import Job, run
from text_gen.errors import Failure
from text_gen.private_server import Address, without_access_flags

DIE, HANG_UP = "die", "hang up"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"max_concurrent_requests": self.server.batch.permits})

    def do_POST(self):
        batch, body = self.server.batch, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        batch.bodies.append(body)
        status = batch.judge(body["prompt"])
        if status == DIE:
            self.server.is_dead, status = True, 424
        if status != HANG_UP:
            error = {"error": {"message": f"No {body['prompt']}", "code": "refused"}}
            self.answer(status, {"text": body["prompt"].upper(), "route": self.path} if status == 200 else error)

    def answer(self, status, body):
        if self.server.is_dead and status != 424:
            return
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.permits, self.starts, self.bodies = 1, 0, []
        self.judge = lambda prompt: 200

    @contextmanager
    def start(self):
        self.starts += 1
        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            server.batch, server.is_dead = self, False
            threading.Thread(target=server.serve_forever, args=(0.002,)).start()
            try:
                yield Address(f"http://127.0.0.1:{server.server_port}", "key")
            finally:
                server.shutdown()

    def run(self, *rows, model="m", **options):
        if rows:
            self.input.write_text("".join(f"{row}\n" for row in rows))
        self.bodies.clear()
        return run(Job(model, self.input, self.output, **options), self.start)

    @property
    def prompts(self):
        return [body["prompt"] for body in self.bodies]

    @property
    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    @property
    def outcomes(self):
        return [(one["custom_id"], one["error"]["code"] if one["error"] else text_of(one)) for one in self.results]


def text_of(result):
    return result["response"]["body"]["text"]


def row(name, prompt=None, **fields):
    request = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt or name}}
    return json.dumps(request | fields, ensure_ascii=False)


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "PAUSE_SECONDS", 0.001)
    return Batch(tmp_path)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: ("\n" + text.replace("\n", " \n\n \t\n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: b"".join(line.encode("utf-8-sig") + b"\n" for line in text.split("\n")),
    ],
)
def test_a_file_gives_the_same_results_however_it_was_saved(batch, save):
    batch.input.write_bytes(save(row("é", "ñ\u2028😀") + "\n" + row(7, "b", url="completions") + "\n"))
    assert batch.run() == 0
    assert batch.outcomes == [("é", "Ñ\u2028😀"), (7, "B")]
    assert batch.results[1]["response"]["body"]["route"] == "/v1/completions"


def test_a_bad_line_is_reported_by_its_number_and_the_rest_are_answered(batch, capsys, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 6000)
    batch.judge = lambda prompt: 400 if "refuse" in prompt else 200
    cases = [
        (row("a"), "a", "A"),
        ('{"custom_id": "b", ', None, "invalid_json_line"),
        (row("a", "other"), None, "duplicate_custom_id"),
        (row("a", url="/v1/load_lora_adapter"), None, "invalid_url"),
        (row("c", url="/v1/embeddings"), "c", "invalid_url"),
        (row("d", method="GET"), "d", "invalid_method"),
        (row("e", body="text"), "e", "invalid_body"),
        (row(None, "f"), None, "invalid_custom_id"),
        ("[1]", None, "invalid_json_line"),
        ("[" * 5000, None, "invalid_json_line"),
        ("1" * 5000, None, "invalid_json_line"),
        (row("g", "x" * 20_000), None, "line_too_long"),
        (row("h", "caf\udce9"), None, "invalid_json_line"),
        (row("i", "refuse\x1b[2J"), "i", "refused"),
        (row("j", body={"prompt": "j", "stream": True, "stream_options": {}}), "j", "J"),
    ]
    batch.input.write_bytes(b"\n" + "\n".join(case[0] for case in cases).encode(errors="surrogateescape"))
    assert batch.run() == len(cases) - 2
    assert batch.outcomes == [case[1:] for case in cases]
    assert batch.bodies[-1] == {"prompt": "j"}
    numbers, log = range(3, len(cases) + 1), capsys.readouterr().err
    assert [result["error"]["line"] for result in batch.results[1:-1]] == list(numbers)
    assert all(f"Line {number}: " in log for number in numbers) and "is on line 2 too" in log and "\x1b" not in log
    assert batch.results[-2]["response"]["status_code"] == 400


def test_a_flood_of_bad_lines_is_cut_short_on_the_screen_but_not_in_the_file(batch, capsys):
    assert batch.run(row("a"), *["?"] * 300) == 300
    assert capsys.readouterr().err.count("Line ") == progress.MOST_REPORTS and len(batch.results) == 301


@pytest.mark.parametrize("text", ["", "\n\n", json.dumps([json.loads(row("a"))], indent=2), "id,prompt\n1,a\n"])
def test_a_file_with_no_request_starts_no_server_and_writes_nothing(batch, text):
    batch.input.write_text(text)
    with pytest.raises(Failure, match="has no requests"):
        batch.run()
    assert (batch.starts, batch.output.exists()) == (0, False)


def test_requests_that_begin_alike_are_sent_together_and_results_keep_the_order_of_the_input(batch):
    # The documents differ only after a long common start.
    prompts = [f"{'rules ' * 500}{f'document {index % 3} ' * 50}question {index}" for index in range(12)]
    batch.run(*(row(index, prompt) for index, prompt in enumerate(prompts)))
    documents = [prompts.index(prompt) % 3 for prompt in batch.prompts]
    assert documents == sorted(documents, key=documents.index)
    assert batch.outcomes == [(index, prompt.upper()) for index, prompt in enumerate(prompts)]


def test_the_server_is_kept_full_and_choices_count_as_requests(batch):
    batch.permits, together, ended = 6, threading.Barrier(3, timeout=60), []

    def judge(prompt):
        open_ones.append(len(batch.bodies) - len(ended))
        together.wait()
        ended.append(prompt)
        return 200

    batch.judge, open_ones = judge, []
    assert batch.run(*(row(index, body={"prompt": "p", "n": 2}) for index in range(12))) == 0
    assert max(open_ones) == 3


def test_a_job_resumes_wherever_its_output_was_cut_off(batch):
    batch.run(row("a"), row("b"))
    whole = batch.output.read_bytes()
    first = whole.index(b"\n")
    for size in [
        *range(0, 24, 4),
        64,
        65,
        first + 70,
        first - 1,
        first,
        first + 1,
        first + 2,
        len(whole) - 1,
        len(whole),
    ]:
        for zeros in {0, 200 * bool(size)}:
            batch.output.write_bytes(whole[:size] + b"\0" * zeros)
            assert batch.run() == 0
            assert batch.output.read_bytes() == whole
            if not zeros:
                assert batch.prompts == ["a", "b"][(size >= first) + (size >= len(whole) - 1) :]


@pytest.mark.parametrize(
    "save", [lambda text: "\n" + text.rstrip(), lambda text: "\ufeff" + text.replace("\n", "\r\n")]
)
def test_results_that_an_editor_has_saved_still_count(batch, save):
    batch.run(row("a"), row("b"))
    batch.output.write_bytes(save(batch.output.read_text()).encode())
    batch.run(row("a"), row("b"), row("c"))
    assert batch.prompts == ["c"] and batch.outcomes == [("a", "A"), ("b", "B"), ("c", "C")]


def test_a_request_is_the_same_with_its_keys_in_another_order(batch):
    batch.run(row("a", body={"prompt": "a", "n": 1}))
    assert (batch.run(row("a", body={"n": 1, "prompt": "a"})), batch.starts) == (0, 1)


def test_a_second_run_answers_only_what_is_new_or_had_failed(batch):
    batch.judge = lambda prompt: 400 if prompt == "b" else 200
    assert batch.run(row("a"), row("b"), "{", row("d")) == 2
    batch.judge = lambda prompt: 200
    assert batch.run(row("e"), row("d"), row("c"), row("b"), row("a")) == 0
    assert batch.prompts == ["e", "c", "b"] and batch.outcomes == [(name, name.upper()) for name in "edcba"]
    assert (batch.run(), batch.starts) == (0, 2)


@pytest.mark.parametrize(
    ("rows", "model", "why", "asked"),
    [
        ((row("a"), row("b", "new")), "m", "has changed since, on line 2", ["new"]),
        ((row("a"),), "m", "is for no request", []),
        ((row("a"), row("b")), "other", "not made by other", ["a", "b"]),
    ],
)
def test_answers_to_another_job_are_neither_used_nor_lost_unasked(batch, rows, model, why, asked):
    batch.run(row("a"), row("b"))
    before = batch.output.read_bytes()
    with pytest.raises(Failure, match=why):
        batch.run(*rows, model=model)
    assert batch.output.read_bytes() == before
    batch.run(model=model, discard_stale=True)
    assert batch.prompts == asked and len(batch.results) == len(rows)


@pytest.mark.parametrize(
    "content",
    [b"notes", b"\0" * 100, row("a").encode() + b"\n", "{}\n".encode("utf-16"), b'{"id": "batch_req_1\nnotes\n'],
)
def test_an_output_that_holds_something_else_is_left_alone(batch, content):
    batch.output.write_bytes(content)
    with pytest.raises(Failure, match="holds something else"):
        batch.run(row("a"), discard_stale=True)
    assert (batch.starts, batch.output.read_bytes()) == (0, content)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_not_taken_as_the_output(batch, link):
    batch.input.write_text(row("a"))
    link(batch.input, batch.output)
    with pytest.raises(Failure, match="it is the input"):
        batch.run()


def test_an_output_that_cannot_be_used_is_refused_before_the_server_starts(batch, tmp_path):
    with batch.output.open("w") as held, pytest.raises(Failure, match="is in use"):
        fcntl.flock(held, fcntl.LOCK_EX)
        batch.run(row("a"))
    for batch.output in (tmp_path, tmp_path / "absent" / "out.jsonl"):
        with pytest.raises(Failure, match="Cannot write"):
            batch.run()
    assert batch.starts == 0


def test_the_output_keeps_its_link_and_its_mode(batch, tmp_path):
    (real := tmp_path / "real").touch(0o600)
    batch.output.symlink_to(real)
    batch.run(row("a"))
    assert batch.output.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and batch.outcomes == [("a", "A")]
    assert len(list(tmp_path.iterdir())) == 3


def test_what_may_pass_is_tried_again_and_what_lasts_becomes_an_error(batch):
    scripts = {"a": [429] * 5 + [503, 200], "b": [424, 200], "c": [HANG_UP, 200], "d": [424] * 2, "e": [HANG_UP] * 2}
    batch.judge = lambda prompt: scripts[prompt].pop(0) if prompt in scripts else 429
    assert batch.run(*map(row, "abcdef")) == 3
    errors = [("d", "refused"), ("e", "connection_error"), ("f", "refused")]
    assert batch.outcomes == [("a", "A"), ("b", "B"), ("c", "C"), *errors] and not any(scripts.values())


def test_a_server_that_dies_is_started_again_as_long_as_it_gets_work_done(batch):
    batch.judge = lambda prompt: DIE if prompt in "bd" and batch.prompts.count(prompt) == 1 else 200
    assert (batch.run(*map(row, "abcde")), batch.starts) == (0, 3)
    assert batch.outcomes == [(name, name.upper()) for name in "abcde"]
    assert Counter(batch.prompts) == Counter("abbcdde")

    batch.judge = lambda prompt: DIE if prompt == "g" else 200
    with pytest.raises(Failure, match="answered no request"):
        batch.run(*map(row, "abcdefg"))
    assert batch.outcomes == [(name, name.upper()) for name in "abcdef"]


def test_a_private_server_drops_the_flags_that_would_open_it():
    flags = ["--port=80", "-tp", "2", "--host", "0.0.0.0", "--api-key", "k", "-p", "1", "--dtype", "float32"]
    assert without_access_flags(flags) == (["-tp", "2", "--dtype", "float32"], ["--port", "--host", "--api-key", "-p"])
