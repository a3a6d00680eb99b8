"""The encoder's process: a crash, a hang or a cancelled call costs only that image."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from pictures import as_file, draw
from vision_models import save_vision_model

from text_gen.checkpoint.config import Config
from text_gen.options import ModelOptions
from text_gen.vision import encoder as encoder_module
from text_gen.vision.encoder import Encoder
from text_gen.vision.messages import BadImage, NotEncoded, Setup
from text_gen.vision.support import find_tower

FILE = as_file(draw(40, 30))
# The faults stand in for those of a decoder.
FAULTS = """
import ctypes, resource, time
from text_gen.vision import decoding

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
real = decoding.decode
faults = {b"crash": lambda: ctypes.string_at(0), b"hang": lambda: time.sleep(1000), b"greed": lambda: bytes(1 << 60)}
decoding.decode = lambda data, most: faults[data]() if data in faults else real(data, most)
"""

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    return find_tower(Config.read(save_vision_model(tmp_path_factory.mktemp("model"), "gemma3")), None, ModelOptions())


@pytest.fixture
def encoder(tower, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    yield (encoder := Encoder(Setup(tower, 10_000), row_width=72))
    encoder.close()


def assert_goes_on(encoder):
    with pytest.raises(BadImage, match="it is empty"):
        encoder.encode(b"", only_tokens=True)


def test_an_image_that_crashes_the_process_does_not_fail_the_one_beside_it(encoder):
    working, crashed = threading.Event(), threading.Event()

    def is_wanted(calls=iter([True])):  # noqa: B008
        """The first call comes before the image is sent, and the second from within the tower."""
        return next(calls, False) or working.set() or crashed.wait(60)

    with ThreadPoolExecutor(1) as pool:
        innocent = pool.submit(encoder.encode, FILE, only_tokens=False, is_wanted=is_wanted)
        assert working.wait(60)
        assert encoder.encode(FILE, only_tokens=True).rows == 16
        with pytest.raises(NotEncoded, match=r"ended on it twice \(Segmentation fault\)"):
            encoder.encode(b"crash", only_tokens=True)
        crashed.set()
        assert len(innocent.result().embeddings) == 16 * 72 * 4


def test_a_process_that_hangs_is_killed(encoder, monkeypatch):
    assert_goes_on(encoder)
    (child,) = (one for one in psutil.Process().children() if "encode-images" in one.cmdline())
    with monkeypatch.context() as patch, pytest.raises(NotEncoded, match="no progress"):
        patch.setattr(encoder_module, "SILENT_SECONDS", 0.1)
        encoder.encode(b"hang", only_tokens=True)
    assert not child.is_running()
    assert_goes_on(encoder)


def test_a_process_that_stops_reading_is_killed(encoder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(NotEncoded, match="no progress"):
        patch.setattr(encoder_module, "SILENT_SECONDS", 0.1)
        (child := psutil.Process(encoder._running().child.pid)).suspend()
        encoder.encode(bytes(10_000_000), only_tokens=True)
    assert not child.is_running()
    assert_goes_on(encoder)


def test_a_lack_of_memory_is_not_blamed_on_the_image(encoder):
    with pytest.raises(NotEncoded, match="the server ran out of memory") as caught:
        encoder.encode(b"greed", only_tokens=True)
    assert not isinstance(caught.value, BadImage)
    assert_goes_on(encoder)


def test_the_tower_stops_for_a_request_that_has_ended(encoder):
    with pytest.raises(NotEncoded, match="its request has ended"):
        encoder.encode(FILE, only_tokens=False, is_wanted=iter([True, False]).__next__)
    assert encoder.encode(FILE, only_tokens=False).rows == 16
