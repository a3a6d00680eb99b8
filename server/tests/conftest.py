import os
import sys
from threading import Lock

import pytest

# Triton reads it when it is imported, which torch and transformers may do.
os.environ["TRITON_INTERPRET"] = "1"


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
