import os
import sys
from threading import Lock

import pytest

# What a real GPU cannot do: share memory between ranks, or run the model of flash-attn's contract.
STAND_IN_FIXTURES = {"on_two_ranks", "flash_attn"}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use a real GPU in place of the CPU that stands in for one")
    parser.addoption("--candidate", type=int, default=0, help="with --gpu, the index of the autotuning candidate")


def pytest_configure(config):
    # Triton reads it when it is imported, which torch and transformers may do.
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu(config) else "1"


def pytest_collectstart(collector):
    """Before any test imports the stand-in, and only in the processes that run tests."""
    if on_gpu(collector.config):
        import real_gpu

        real_gpu.install(collector.config.getoption("--candidate"))


def pytest_collection_modifyitems(config, items):
    if on_gpu(config):
        config.hook.pytest_deselected(items=list(filter(needs_the_stand_in, items)))
        items[:] = [item for item in items if not needs_the_stand_in(item)]


def on_gpu(config):
    return config.getoption("--gpu", default=False)


def needs_the_stand_in(item):
    ranks = item.callspec.params.get("ranks", 1) if hasattr(item, "callspec") else 1
    return bool(item.get_closest_marker("stand_in") or STAND_IN_FIXTURES & set(item.fixturenames) or ranks > 1)


@pytest.fixture
def quick_kernels(request):
    """Triton's on a real GPU. Its interpreter is slow, so the CPU gets plain torch."""
    if not on_gpu(request.config):
        request.getfixturevalue("without_triton")


@pytest.fixture
def without_triton(monkeypatch):
    """As if it were not installed."""
    for name in [name for name in sys.modules if name.startswith("text_gen.backends.torch.kernels")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("text_gen.backends.torch.kernels", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)


@pytest.fixture
def flash_attn(monkeypatch):
    """Installs the model of flash-attn's contract under that library's name."""
    import flash_contract

    monkeypatch.setitem(sys.modules, "flash_attn", flash_contract)
    return flash_contract


@pytest.fixture
def loading_in_turns(monkeypatch):
    """transformers changes torch's global state as it loads, so ranks that are threads take turns at that."""
    from text_gen.backends.fallback.source import Source

    load, turn = Source.load, Lock()

    def load_in_turn(*arguments):
        with turn:
            return load(*arguments)

    monkeypatch.setattr(Source, "load", load_in_turn)
