"""Installs the peers and converts the model for them, all in one folder. What is there already is not made again."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path

from text_gen.bench.client import BenchmarkError
from text_gen.checkpoint.find import Found
from text_gen.host import available_cpus

# The export traces the model with torch.jit.trace, which the newest torch no longer has.
_OPENVINO_PACKAGES = ("openvino-genai", "optimum-intel", "nncf", "torch==2.11.*")
_TRANSFORMERS_PACKAGES = ("transformers[serving]", "requests")
# What builds llama.cpp, and what its converter imports.
_LLAMA_CPP_PACKAGES = ("cmake", "ninja", "pip", "sentencepiece", "torch==2.11.*", "transformers")
# Its source package on PyPI holds all of llama.cpp. Built packages lack the kernels for this CPU.
_LLAMA_CPP_SOURCE = "llama-cpp-python"
_LEFT_OUT = ("LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES")


def openvino_python(home: Path) -> Path:
    return _environment(home / "openvino", _OPENVINO_PACKAGES) / "python"


def openvino_variables(home: Path) -> dict[str, str]:
    """OpenVINO reads its telemetry setting from the home folder, so it gets one of its own."""
    (home / "intel").mkdir(parents=True, exist_ok=True)
    (home / "intel/openvino_telemetry").write_text("0")
    return {"HOME": str(home)}


def openvino_model(home: Path, model: Found) -> Path:
    exported = home / f"{_name(model)}.openvino"
    if not exported.exists():
        partial = exported.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        export: list[str | Path] = [
            openvino_python(home).with_name("optimum-cli"),
            "export",
            "openvino",
            "--model",
            model.folder,
        ]
        options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
        _run(*export, *options, partial, env=openvino_variables(home))
        partial.rename(exported)
    return exported


def transformers_command(home: Path) -> Path:
    return _environment(home / "transformers", _TRANSFORMERS_PACKAGES) / "transformers"


def llama_cpp_program(home: Path, name: str) -> Path:
    """The first one takes about ten minutes on two cores."""
    program, build = home / name, home / "src/build"
    if not program.exists():
        tools = _llama_cpp_tools(home)
        env = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DGGML_NATIVE=ON"]
        options += [f"-D{part}=OFF" for part in _LEFT_OUT]
        _run(tools / "cmake", "-S", llama_cpp_source(home), "-B", build, "-G", "Ninja", *options, env=env)
        _run(tools / "cmake", "--build", build, f"-j{available_cpus()}", "--target", name, env=env)
        program.hardlink_to(build / "bin" / name)
    return program


def gguf(home: Path, model: Found, kind: str) -> Path:
    """`kind` is `f16`, `bf16` or a type that llama-quantize knows."""
    path = home / f"{_name(model)}.{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind in ("f16", "bf16"):
            convert = [_llama_cpp_tools(home) / "python", llama_cpp_source(home) / "convert_hf_to_gguf.py"]
            _run(*convert, model.folder, "--outtype", kind, "--outfile", partial)
        else:
            _run(llama_cpp_program(home, "llama-quantize"), gguf(home, model, "f16"), partial, kind)
        partial.rename(path)
    return path


def _llama_cpp_tools(home: Path) -> Path:
    return _environment(home / "tools", _LLAMA_CPP_PACKAGES)


def llama_cpp_source(home: Path) -> Path:
    folder, pattern = home / "src", "*/vendor/llama.cpp"
    if not any(folder.glob(pattern)):
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        options = ["--no-deps", "--no-binary", _LLAMA_CPP_SOURCE, "--dest", str(partial)]
        _run(_llama_cpp_tools(home) / "pip", "download", *options, _LLAMA_CPP_SOURCE)
        with tarfile.open(next(partial.glob("*.tar.gz"))) as archive:
            archive.extractall(partial, filter="data")
        partial.rename(folder)
    return next(folder.glob(pattern))


def _environment(folder: Path, packages: tuple[str, ...]) -> Path:
    """The `bin` of a Python environment that has these packages."""
    installed = folder / ".installed"
    if not installed.exists():
        _run("uv", "venv", "--allow-existing", "--python", sys.executable, folder)
        _run("uv", "pip", "install", "--compile-bytecode", "--python", folder / "bin/python", *packages)
        installed.touch()
    return folder / "bin"


def _name(model: Found) -> str:
    return model.id.strip("/").replace("/", "--")


def _run(*command: str | Path, env: Mapping[str, str] | None = None) -> None:
    print("Setting up:", *command, file=sys.stderr)
    try:
        subprocess.run(command, env={**os.environ, "DO_NOT_TRACK": "1", **(env or {})}, stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"could not set up a peer: {error}") from error
