"""`make test-install`: text-gen as users install it, in new environments outside the checkout.

Each case builds and installs torch, so the file's name keeps it out of `make test`. CARGO_TARGET_DIR, if set, lets the
builds share their work.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CHECKOUT, Server

SECONDS = 3600
pytestmark = pytest.mark.timeout(SECONDS)


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True, timeout=SECONDS)


def wheel(folder):
    maturin = Path(sys.executable).with_name("maturin")
    run(maturin, "build", "--release", "--locked", "--interpreter", sys.executable, "--out", folder, cwd=CHECKOUT)
    [built] = folder.glob("*.whl")
    return built


def sdist(folder):
    run(Path(sys.executable).with_name("maturin"), "sdist", "--out", folder, cwd=CHECKOUT)
    [built] = folder.glob("*.tar.gz")
    return built


def git_url(_):
    """The commit that is checked out: changes that are not committed play no part."""
    return f"git+{CHECKOUT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=CHECKOUT).stdout.strip()}"


@pytest.mark.parametrize("source", [wheel, sdist, git_url])
def test_a_new_environment_serves_the_model(source, tmp_path):
    programs = tmp_path / "environment/bin"
    run(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    run(programs / "pip", "install", "--no-compile", source(tmp_path), cwd=tmp_path)

    location = run(programs / "python", "-c", "import text_gen; print(text_gen.__file__)", cwd=tmp_path).stdout
    assert Path(location).is_relative_to(programs.parent)
    assert "download-weights" in run(programs / "text-gen-server", "--help", cwd=tmp_path).stdout

    # An empty PATH shows that serving needs neither a compiler nor the environment to be activated.
    env = {"PATH": "", "PYTHONPATH": None, "VIRTUAL_ENV": None}
    with Server("--num-shard", 2, launcher=programs / "text-gen-launcher", env=env, cwd=tmp_path) as server:
        assert server.generate("The capital of France is", max_new_tokens=20)["generated_text"].startswith(" Paris")
        server.process.terminate()
        assert server.wait_for_exit() == 0
