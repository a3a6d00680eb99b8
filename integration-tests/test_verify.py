"""`text-gen-server verify`, and code that comes with a model."""

import re
import subprocess

from checkpoints import as_text, edit_json, random_ids, save_tiny
from harness import DEADLINE_SECONDS, LAUNCHER, Server

OWN_CODE = """
import pathlib

import transformers

pathlib.Path({marker!r}).touch()


class HarbourConfig(transformers.LlamaConfig):
    model_type = "harbour"


class HarbourModel(transformers.LlamaForCausalLM):
    config_class = HarbourConfig
"""


def verify(folder, *flags):
    command = [LAUNCHER.with_name("text-gen-server"), "verify", folder, "--prompt", as_text(random_ids(50)), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    largest = re.search(r"(?im)^.*largest difference\D*(\d[\d.e-]*\d).*\n\Z", done.stdout)
    assert largest, done.stdout + done.stderr
    return done.returncode, float(largest[1])


def test_rounded_weights_show_and_fail_a_tight_tolerance(tiny, monkeypatch):
    # A deployment's variables: one hides the line that says "Ready", and the other locks the server.
    monkeypatch.setenv("LOG_LEVEL", "warn")
    monkeypatch.setenv("API_KEY", "sesame")
    status, largest = verify(tiny, "--dtype", "bfloat16", "--num-shard", "2", "--tolerance", "0.002")
    assert status == 1
    assert 0.002 < largest < 0.2


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, marker = save_tiny(tmp_path / "model"), tmp_path / "it ran"
    (folder / "harbour.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "harbour.HarbourConfig", "AutoModelForCausalLM": "harbour.HarbourModel"}
    edit_json(folder / "config.json", model_type="harbour", auto_map=classes)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))

    with Server(model=folder, wait=False) as server:
        assert server.wait_for_exit() == 1
    assert "--trust-remote-code" in server.log
    assert not marker.exists()

    # A deployment's flags.
    status, largest = verify(folder, "--trust-remote-code", "--api-key", "sesame", "-p", "1", "--hostname=127.0.0.2")
    assert marker.exists()
    assert status == 0
    assert largest < 0.002
