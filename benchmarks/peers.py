"""The servers that text-gen is compared with, each set up to do its best."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.contender import HOST, Contender
from text_gen.bench.client import BenchmarkError
from text_gen.checkpoint.find import Found
from text_gen.host import available_cpus

# The export traces the model with torch.jit.trace, which the newest torch no longer has.
_OPENVINO_PACKAGES = ("openvino-genai", "optimum-intel", "nncf", "torch==2.11.*")
# llama.cpp's formats of the same size as ours.
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}


def openvino(home: Path, model: Found) -> Contender:
    """Installs OpenVINO in `home/openvino` and exports the model beside it, unless that has been done."""
    environment = home / "openvino"
    python = environment / "bin/python"
    if not (environment / "bin/optimum-cli").exists():
        _run("uv", "venv", "--allow-existing", "--python", sys.executable, environment)
        _run("uv", "pip", "install", "--python", python, *_OPENVINO_PACKAGES)

    # OpenVINO reads its telemetry setting from the home folder, so it gets one of its own.
    (home / "intel").mkdir(exist_ok=True)
    (home / "intel/openvino_telemetry").write_text("0")
    env = {"HOME": str(home), "DO_NOT_TRACK": "1"}

    exported = home / f"{_name(model)}.openvino"
    if not exported.exists():
        partial = exported.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
        _run(environment / "bin/optimum-cli", "export", "openvino", "--model", model.folder, *options, partial, env=env)
        partial.rename(exported)

    server = Path(__file__).with_name("openvino_server.py")
    options = ["--tokenizer", str(model.tokenizer), "--threads", str(available_cpus()), "--host", HOST]
    return Contender("OpenVINO", [python, "-P", server, exported, *options], env)


def llama_cpp_files(home: Path, model: Found, quantize: str | None) -> tuple[Path, Path]:
    """Where the server and the model are looked for by default."""
    suffix = f".{GGUF_TYPES[quantize]}" if quantize else ""
    return home / "llama-server", home / f"{_name(model)}{suffix}.gguf"


def llama_cpp(server: Path, gguf: Path, quantize: str | None) -> Contender:
    then = f" and then llama-quantize to {GGUF_TYPES[quantize]}" if quantize else ""
    for path, option in ((server, "--llama-server"), (gguf, "--gguf")):
        if not path.is_file():
            raise BenchmarkError(
                f"{path} does not exist. Build llama.cpp's llama-server for this CPU, convert the model with its "
                f"convert_hf_to_gguf.py --outtype f16{then}, and put the file there or name it with {option}"
            )
    options = ["-np", "16", "-c", "32768", "-fa", "on", "--cache-ram", "0", "--threads", str(available_cpus())]
    return Contender("llama.cpp", [server.resolve(), "--model", gguf, "--host", HOST, *options])


def _name(model: Found) -> str:
    return model.id.strip("/").replace("/", "--")


def _run(*command: str | Path, env: Mapping[str, str] | None = None) -> None:
    print("Setting up:", *command, file=sys.stderr)
    try:
        subprocess.run(command, env={**os.environ, **(env or {})}, stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"could not set up a peer: {error}") from error
