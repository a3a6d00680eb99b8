"""`text-gen-server run-batch` as a user runs it, and kills it."""

import json
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from harness import LAUNCHER, START_SECONDS, is_running, wait_until

COMMAND = [str(LAUNCHER.with_name("text-gen-server")), "run-batch"]
FILES = ["-i", "in.jsonl", "-o", "out.jsonl"]
# One request at a time, so that a job has a middle.
SLOW = ["--max-concurrent-requests", "1"]
REQUESTS = 40


def write(folder, *requests):
    rows = [{"custom_id": f"r{index}", "url": url, "body": body} for index, (url, body) in enumerate(requests)]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def run(folder, *words):
    return subprocess.run(
        [*COMMAND, *map(str, words)], cwd=folder, capture_output=True, text=True, timeout=START_SECONDS
    )


def test_each_route_gives_what_a_server_gives_and_bad_lines_are_named(tmp_path, smol_folder, server):
    chat = {"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 6, "temperature": 0}
    completion = {"prompt": "1, 2, 3,", "max_tokens": 6, "seed": 1, "n": 2}
    response = {"input": "Name a city.", "max_output_tokens": 6, "temperature": 0}
    requests = [("/v1/chat/completions", chat), ("/v1/completions", completion), ("/v1/responses", response)]
    write(tmp_path, *requests, ("/v1/completions", completion | {"prompt": "word " * 100}), ("/v1/embeddings", {}))
    # In the order of vLLM's command.
    result = run(tmp_path, *FILES, "--model", smol_folder, "--max-total-tokens", 64, "--port", 80)
    assert (result.returncode, result.stdout) == (3, ""), result.stderr
    assert all(text in result.stderr for text in ("Ignoring --port", "Line 4: ", "Line 5: ", "3 answers and 2 errors"))
    assert "Success" not in result.stderr and "Refused" not in result.stderr
    results = read(tmp_path)
    bodies = [one["response"]["body"] for one in results[:3]]
    for (url, body), given in zip(requests[:2], bodies, strict=False):
        assert given["choices"] == server.client.post(url, json=body).json()["choices"]
    assert bodies[2]["output"][0]["content"][0]["text"] == bodies[0]["choices"][0]["message"]["content"]
    assert [one["error"] and one["error"]["code"] for one in results[2:]] == [
        None,
        "context_length_exceeded",
        "invalid_url",
    ]


def test_a_check_and_a_start_that_fails_write_nothing(tmp_path, tiny):
    write(tmp_path, ("/v1/completions", {"prompt": "w5"}))
    assert run(tmp_path, tiny, *FILES, "--check").returncode == 0
    result = run(tmp_path, tiny, *FILES, "--num-shard", 0)
    assert result.returncode == 1 and "--num-shard" in result.stderr and "Traceback" not in result.stderr
    assert "must come before" in run(tmp_path, *FILES, "--num-shard", 1, tiny).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@contextmanager
def midway(folder, model):
    """A job that has written a result more than its output had, and is paused with more to do."""
    output = folder / "out.jsonl"
    before = output.read_bytes().count(b"\n") if output.exists() else 0
    with subprocess.Popen([*COMMAND, str(model), *FILES, *SLOW], cwd=folder, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > before, "a result", START_SECONDS)
            job.send_signal(signal.SIGSTOP)
            family = psutil.Process(job.pid).children(recursive=True)
            yield job, family
            wait_until(lambda: not any(is_running(process.pid) for process in family), "the server's end")
        finally:
            job.kill()


@pytest.mark.thorough
def test_no_line_is_lost_or_repeated_when_the_job_or_its_server_is_killed(tmp_path, smol_folder, server):
    bodies = [{"prompt": f"Boat {index}", "max_tokens": 4, "seed": index} for index in range(REQUESTS)]
    write(tmp_path, *(("/v1/completions", body) for body in bodies))
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        with midway(tmp_path, smol_folder) as (job, _):
            job.send_signal(number)
            job.send_signal(signal.SIGCONT)
            log = job.communicate(timeout=START_SECONDS)[1]
            assert job.returncode == status and "Traceback" not in log, log
    earlier = read(tmp_path)
    with midway(tmp_path, smol_folder) as (job, family):
        family[0].kill()
        job.send_signal(signal.SIGCONT)
        log = job.communicate(timeout=START_SECONDS)[1]
        assert job.returncode == 0 and "started again" in log, log
    results = read(tmp_path)
    assert [one["custom_id"] for one in results] == [f"r{index}" for index in range(REQUESTS)]
    assert all(one in results for one in earlier)
    for body, one in zip(bodies, results, strict=True):
        assert one["response"]["body"]["choices"] == server.client.post("/v1/completions", json=body).json()["choices"]
