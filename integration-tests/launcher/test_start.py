"""`--check`, and starts in the places and with the mishaps that users meet."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoints import as_text, assert_matches, edit_json, random_ids
from harness import LAUNCHER, SMOL, Server, is_running, wait_until
from safetensors.torch import load_file

from text_gen._native import VERSION


def check(folder, *flags):
    command = [LAUNCHER, "--model-id", folder, "--check", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_check_prints_the_plan_and_needs_no_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = check(tiny, "--port", taken.getsockname()[1])
    assert (result.returncode, result.stderr) == (0, "") and result.stdout.startswith(f"Plan for {tiny}:\n")
    flags = ("--json-output", "--num-shard", 2, "--max-batch-total-tokens", 64, "--dtype", "bfloat16")
    verdict = json.loads(check(tiny, *flags).stdout)
    plan = verdict["plan"]
    assert (verdict["ok"], len(plan["shards"]), plan["max_total_tokens"], plan["dtype"]) == (True, 2, 64, "bfloat16")


def test_the_check_and_a_start_report_the_same_faults_once(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    edit_json(folder / "config.json", num_hidden_layers=3)
    text, data = check(folder), check(folder, "--json-output")
    assert (text.returncode, text.stdout, data.returncode) == (1, "", 1)
    whats = ["The weights lack 9 tensors", f"There is no tokenizer in {folder}"]
    assert [fault["what"] for fault in json.loads(data.stdout)["faults"]] == whats
    assert re.findall("error: (.*)", text.stderr) == whats
    with Server("--num-shard", 2, model=folder, wait=False) as server:
        assert server.wait_for_exit() == 1
    assert server.log.endswith(text.stderr) and server.log.count("error:") == 2


def test_a_compiled_bin_checkpoint_with_its_tokenizer_elsewhere_serves_on_two_shards(tiny, tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    (folder / "config.json").write_text((tiny / "config.json").read_text(), "utf-16")
    tensors = {f"_orig_mod.{name}": tensor for name, tensor in load_file(tiny / "model.safetensors").items()}
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "tokenizer.json").write_text((tiny / "tokenizer.json").read_text(), "utf-8-sig")
    flags = ("--num-shard", 2, "--dtype", "float32", "--tokenizer-id", tmp_path, "--json-output")
    with Server(*flags, model="~/my model/", env={"HOME": tmp_path}) as server:
        details = server.generate(as_text(random_ids(20)), max_new_tokens=4, decoder_input_details=True)["details"]
        maps = Path(f"/proc/{server.children()['shard 1']}/maps").read_text()
    tokens = details["prefill"] + details["tokens"]
    assert_matches(tiny, [token["id"] for token in tokens], [token["logprob"] for token in tokens[1:]])
    assert any("Dropping the prefix `_orig_mod.`" in json.loads(line)["message"] for line in server.log.splitlines())
    # The size of /dev/shm, which is 64 MB in a container, does not matter.
    assert "/memfd:text-gen" in maps and "/dev/shm" not in maps and "libtorch" not in maps


def test_an_offline_start_on_two_cpus_connects_nowhere_and_writes_nothing(smol_folder, tmp_path):
    cache, home = tmp_path / "cache", tmp_path / "home"
    repository = cache / smol_folder.parents[1].name
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(smol_folder.name)
    shutil.copytree(smol_folder, repository / "snapshots" / smol_folder.name, copy_function=os.symlink)
    home.mkdir()

    def stamps():
        return {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}

    before, cpus = stamps(), os.sched_getaffinity(0)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_HUB_OFFLINE": 1, "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HOME": home}
        env |= {"HF_HOME": None, "XDG_CACHE_HOME": None}
        os.sched_setaffinity(0, sorted(cpus)[:2])
        try:
            with Server("--huggingface-hub-cache", cache, "--num-shard", 2, model=SMOL, env=env) as server:
                assert "Paris" in server.generate("The capital of France is", max_new_tokens=3)["generated_text"]
        finally:
            os.sched_setaffinity(0, cpus)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert stamps() == before
    assert re.findall(r"on (\d+) thread", server.log) == ["1", "1"]


def test_an_engine_of_another_version_is_refused_with_both_versions(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from text_gen import _native\n_native.VERSION = '0.0.1'")
    with Server(model=tiny, env={"PYTHONPATH": tmp_path}, wait=False) as server:
        assert server.wait_for_exit() == 1
    assert re.search(rf"mixed\n  why: the launcher is version {VERSION}, and the engine .* version 0.0.1", server.log)


@pytest.mark.parametrize(
    ("action", "flags", "report"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", (), "stuck loading the weights\n  why: a signal such as SIGSTOP"),
        ("signal.pause()", ("--startup-timeout", 5), "stuck loading the weights\n  why: there has been no progress"),
    ],
    ids=["paused", "hung"],
)
def test_a_shard_that_is_stuck_at_the_start_is_named_and_nothing_is_left(tiny, tmp_path, action, flags, report):
    hook = f"import os, signal, sys\nif '--rank 0' in ' '.join(sys.orig_argv): {action}"
    (tmp_path / "sitecustomize.py").write_text(hook)
    with Server("--num-shard", 2, *flags, model=tiny, env={"PYTHONPATH": tmp_path}, wait=False) as server:
        children = wait_until(lambda: "shard 1" in (found := server.children()) and found, "the shards")
        assert server.wait_for_exit() == 1
    assert f"error: Shard 0 is {report}" in server.log
    assert not any(map(is_running, children.values()))


def test_a_shard_that_is_killed_while_it_loads_is_reported_as_such(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import signal, sys\nif 'serve' in sys.orig_argv: signal.pause()")
    with Server(model=tiny, env={"PYTHONPATH": tmp_path}, wait=False) as server:
        os.kill(wait_until(lambda: server.children().get("shard 0"), "the shard"), signal.SIGKILL)
        assert server.wait_for_exit() == 1
    assert "error: Shard 0 was killed by signal 9" in server.log and "memory" in server.log
