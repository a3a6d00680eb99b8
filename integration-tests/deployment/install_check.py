"""`make test-install`: text-gen as users install it, in new environments outside the checkout.

Each case builds and installs torch, so the file's name keeps it out of `make test`. CARGO_TARGET_DIR, if set, lets the
builds share their work.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import LLAMA, save_tiny
from harness import CHECKOUT, Server

SECONDS = 3600
# An empty PATH shows that serving needs neither a compiler nor the environment to be activated.
BARE = {"PATH": "", "PYTHONPATH": None, "VIRTUAL_ENV": None}
pytestmark = pytest.mark.timeout(SECONDS)


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True, timeout=SECONDS)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    run("make", "wheel", f"WHEELS={folder}", cwd=CHECKOUT)
    [built] = folder.glob("*.whl")
    return built


def sdist(folder):
    run(Path(sys.executable).with_name("maturin"), "sdist", "--out", folder, cwd=CHECKOUT)
    [built] = folder.glob("*.tar.gz")
    return built


def git_url(_):
    """The commit that is checked out: changes that are not committed play no part."""
    return f"git+{CHECKOUT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=CHECKOUT).stdout.strip()}"


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder / "environment", cwd=folder)
    return folder / "environment/bin"


def assert_serves(programs, cwd):
    location = run(programs / "python", "-c", "import text_gen; print(text_gen.__file__)", cwd=cwd).stdout
    assert Path(location).is_relative_to(programs.parent)
    assert "download-weights" in run(programs / "text-gen-server", "--help", cwd=cwd).stdout
    with Server("--num-shard", 2, launcher=programs / "text-gen-launcher", env=BARE, cwd=cwd) as server:
        assert server.generate("The capital of France is", max_new_tokens=20)["generated_text"].startswith(" Paris")
        server.process.terminate()
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize("source", [sdist, git_url])
def test_a_new_environment_builds_and_serves_the_model(source, tmp_path):
    programs = new_environment(tmp_path)
    run(programs / "pip", "install", "--no-compile", source(tmp_path), cwd=tmp_path)
    assert_serves(programs, tmp_path)


def test_the_wheel_needs_no_compiler_and_only_an_old_c_library(wheel, tmp_path):
    assert re.search(r"-cp311-abi3-.*manylinux_2_28_", wheel.name)
    programs = new_environment(tmp_path)
    run("env", "PATH=", programs / "pip", "install", "--no-compile", "--only-binary", ":all:", wheel, cwd=tmp_path)
    [module] = programs.parent.glob("lib/*/site-packages/text_gen/_native*.so")
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", module.read_bytes()))) <= 28
    assert_serves(programs, tmp_path)


def test_without_torch_a_native_family_is_served_and_another_says_what_it_needs(wheel, tmp_path):
    programs = new_environment(tmp_path)
    (tmp_path / "excludes.txt").write_text("torch\n")
    run("uv", "pip", "install", "--python", programs / "python", "--excludes", "excludes.txt", wheel, cwd=tmp_path)
    assert not re.search("torch|nvidia|triton", run(programs / "pip", "list", cwd=tmp_path).stdout)
    assert_serves(programs, tmp_path)
    other = save_tiny(tmp_path / "model", "arcee", **LLAMA)
    with Server(model=other, launcher=programs / "text-gen-launcher", env=BARE, wait=False) as server:
        assert server.wait_for_exit() == 1 and "error: PyTorch is not installed" in server.log
