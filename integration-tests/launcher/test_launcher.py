"""The launcher's start: flags, the port, and what it says when it cannot serve."""

import re
import shlex
import signal
import socket
import stat
from pathlib import Path

import httpx
import pytest
from harness import SMOL, Server, options_of, wait_until

from deploy import healthcheck


def refusal(*flags, status=1, **options):
    """The log of a launcher that must not start."""
    with Server(*flags, wait=False, **options) as server:
        assert server.wait_for_exit() == status
        assert "Traceback" not in server.log and server.log.count("error:") == 1
        return server.log


def variant(source, folder, changes):
    """The model in `source`, with some files replaced."""
    folder.mkdir()
    for path in source.iterdir():
        if path.name in changes:
            (folder / path.name).write_text(changes[path.name])
        else:
            (folder / path.name).symlink_to(path)
    return folder


def test_a_hub_model_is_served_on_loopback_under_its_id(server, smol_folder):
    info = server.client.get("/info").json()
    assert (info["model_id"], info["model_sha"]) == (SMOL, smol_folder.name)
    assert server.url.startswith("http://127.0.0.1:")


def test_the_summary_has_a_command_that_works(server):
    summary = server.log.partition(f"Serving {SMOL}:\n")[2].partition("Ready at")[0]
    rows = dict(re.findall(r"^ +(\w+) +(.*)", summary, re.MULTILINE))
    assert rows["cache"] == f"{server.client.get('/info').json()['max_batch_total_tokens']} tokens"
    assert server.client.get(rows["docs"]).status_code == 200
    curl, url, _, header, _, body = shlex.split(rows["try"])
    reply = server.client.post(url, headers=[header.split(": ")], content=body)
    assert curl == "curl" and reply.json()["generated_text"]


def test_a_taken_port_is_refused_before_anything_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        log = refusal("--port", port, env={"LOG_LEVEL": "debug"})
    assert log.strip().splitlines() == [
        f"error: Cannot listen on 127.0.0.1:{port}",
        f"  why: port {port} is already in use",
        "  fix: Stop what is using it, or choose another with --port",
    ]


def test_a_flag_that_contradicts_a_variable_is_refused():
    log = refusal("--max-input-length", 100, env={"MAX_TOTAL_TOKENS": 50}, status=2)
    assert log.startswith("error: --max-input-length (100) must be less than --max-total-tokens (50)")


def test_the_model_is_required():
    assert "--model-id" in refusal(model=None, env={"MODEL_ID": ""}, status=2)


def test_a_missing_folder_is_named_even_with_the_log_off(tmp_path):
    log = refusal(model=tmp_path / "absent", env={"LOG_LEVEL": "off"})
    assert log.strip().startswith(f"error: Cannot open the folder {tmp_path / 'absent'}\n  why: no such file")


def test_a_socket_path_that_is_too_long_is_refused(tmp_path):
    log = refusal("--shard-uds-path", tmp_path / ("x" * 100))
    assert "too long for a socket" in log and "--shard-uds-path" in log


def test_a_fault_that_every_shard_meets_is_reported_once(tiny, tmp_path):
    # The check would find any fault of the files, and so no shard would start.
    hook = """if "serve" in __import__("sys").orig_argv:
        from text_gen.checkpoint.config import Config
        from text_gen.errors import Failure
        def fail(_): raise Failure("The disk is made up", "of a test", "Do nothing")
        Config.read = fail
    """
    (tmp_path / "sitecustomize.py").write_text(hook)
    log = refusal("--num-shard", 3, model=tiny, env={"PYTHONPATH": tmp_path})
    assert re.search(r"error: Shard \d failed: The disk is made up\n", log) and log.count("made up") == 1


def test_a_fault_in_the_router_is_reported_as_the_routers(smol_folder, tmp_path):
    # With no settings to apply to it, the router is the first to load the tokenizer.
    files = dict.fromkeys(["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"], "{}")
    log = refusal(model=variant(smol_folder, tmp_path / "model", files))
    report = log.split("error:")[1]
    assert report.startswith(" The router failed") and "tokenizer.json" in report


def test_the_port_answers_with_the_stage_while_the_hub_is_slow_and_ctrl_c_still_works(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HUB_OFFLINE": None}
        with Server("--huggingface-hub-cache", tmp_path, env=env, wait=False) as server:
            url = "http://" + server.wait_for_log(r"starting on (\S+)")[1]

            def reports_the_stage():
                response = httpx.get(f"{url}/health", timeout=60, trust_env=False)
                assert response.status_code == 503
                return "fetching the model" in response.text

            wait_until(reports_the_stage, "the stage")
            server.press_ctrl_c()
            assert server.wait_for_exit() == 0


def test_it_starts_from_variables_alone_in_awkward_surroundings(smol_folder, tmp_path):
    (tmp_path / "my model").symlink_to(smol_folder)
    for module in ("text_gen", "typer", "signal"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the working folder shadows a module')")
    deep = tmp_path / ("deep" * 30)
    deep.mkdir()
    env = {
        "MODEL_ID": "my model/",
        "HOSTNAME": "pod-7f9c",
        "MAX_TOTAL_TOKENS": 64,
        "MAX_INPUT_LENGTH": 10,
        "MAX_BATCH_SIZE": "",
        "PREFIX_CACHING": "0",
        "TMPDIR": deep,
    }
    with Server("--max-input-length", 20, model=None, env=env, cwd=tmp_path) as server:
        info = server.client.get("/info").json()
        assert (info["model_id"], info["max_total_tokens"], info["max_input_tokens"]) == ("my model", 64, 20)
        assert "pod-7f9c" in server.log and server.url.startswith("http://127.0.0.1:")
        assert "Paris" in server.generate("The capital of France is", max_new_tokens=3)["generated_text"]

        run_directory = Path(options_of(server.children()["shard 0"])["socket"]).parents[1]
        assert stat.S_IMODE(run_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("level", ["warn", "debug"])
def test_log_level_decides_what_is_shown(tiny, level):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server("--port", port, "--revision", "v1", model=tiny, env={"LOG_LEVEL": level}, wait=False) as server:
        server.wait_for_log(r"WARN model +Ignoring --revision")
        url = f"http://127.0.0.1:{port}/health"
        wait_until(lambda: httpx.get(url, timeout=60, trust_env=False).status_code == 200, "health")
        server.process.send_signal(signal.SIGTERM)
        assert server.wait_for_exit() == 0
        levels = set(re.findall(r"^\S+Z +(\w+) ", server.log, re.MULTILINE))
        assert levels == ({"WARN"} if level == "warn" else {"WARN", "INFO", "DEBUG"})


def test_the_images_health_check_finds_the_routers_port(server):
    inode = healthcheck.router_socket(str(server.children()["router"]))
    assert healthcheck.address_of(inode) == ("127.0.0.1", httpx.URL(server.url).port)
