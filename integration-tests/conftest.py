import pytest

pytest.register_assert_rewrite("agent_model", "harness", "showing")

from agent_model import save_agent_model  # noqa: E402
from harness import SMOL, Server  # noqa: E402

from text_gen.checkpoint.find import find  # noqa: E402


@pytest.fixture(scope="session")
def smol_folder():
    """The real model's files. A server given this folder starts without asking the Hub."""
    return find(SMOL).folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model whose words are w0, w1 and so on. Copy it to change it."""
    # Here, so that tests which need no torch do not wait for its import.
    from checkpoints import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server():
    """The real model with default flags, shared by all tests. Leave it healthy and idle."""
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A scripted model that thinks and calls tools, as the cues in `agent_model.SCRIPTS` tell it to."""
    flags = ["--served-model-name", "first", "org/second", "--response-store-size", 200_000, "--payload-limit", 500_000]
    with Server(*flags, model=save_agent_model(tmp_path_factory.mktemp("agent"))) as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Shows the log of each server that a failed test got from a fixture."""
    report = yield
    if report.failed:
        for name, value in getattr(item, "funcargs", {}).items():
            if isinstance(value, Server):
                report.sections.append((f"The end of the log of {name}", value.log[-8000:]))
    return report
