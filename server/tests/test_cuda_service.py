"""The gRPC service over a back end that runs behind the host."""

import threading
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from checkpoints import random_ids, save_tiny
from driving import complete, load_backend, load_cuda, start_engine

from text_gen import _native
from text_gen.backends.cuda.stand_in import StandInCard
from text_gen.engine.messages import MASKED, SAMPLE
from text_gen.shard.service import Service
from text_gen.shard.wire import MESSAGES, SERVICE

PROMPT = random_ids(5)
SECONDS = 60


class SlowCard(StandInCard):
    """Its results arrive only while `running` is set."""

    def __init__(self):
        super().__init__()
        self.running, self.launches = threading.Event(), threading.Semaphore(0)

    def download(self, values):
        download = super().download(values)
        self.launches.release()
        return lambda: self.running.wait(SECONDS) and download()


@pytest.fixture
def shard(tmp_path, tmp_path_factory, without_triton):
    card, socket, requests = SlowCard(), tmp_path_factory.mktemp("s") / "shard", SimpleQueue()
    service = Service(load_cuda(save_tiny(tmp_path), card=card), [], leads=True)
    service.listen(socket)
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        card.running.set()
        start = MESSAGES["StartRequest"](version=_native.VERSION, max_step_tokens=8, slots=2, tokenizer_size=211)
        channel.unary_unary(f"/{SERVICE}/Start")(start.SerializeToString(), timeout=SECONDS)
        card.launches = threading.Semaphore(0)
        run = channel.stream_stream(f"/{SERVICE}/Run", response_deserializer=MESSAGES["StepResult"].FromString)
        results = run(iter(requests.get, None), timeout=SECONDS)
        yield card, lambda **message: requests.put(MESSAGES["RunRequest"](**message).SerializeToString()), results
        requests.put(None)
        assert list(results) == []


def step(number, flags=SAMPLE):
    def column(*values):
        return np.array(values, "<u4").tobytes()

    if number:
        return {
            "id": number,
            "slots": column(0),
            "starts": column(4 + number),
            "counts": column(1),
            "flags": bytes([flags]),
        }
    sampling = {"repetition_penalty": 1, "top_p": 1, "typical_p": 1}
    admissions = [{"tokens": column(*PROMPT), "prompt_length": 5, "sampling": sampling}]
    rows = {"slots": column(0), "starts": column(0), "counts": column(5), "flags": bytes([flags])}
    return {"admissions": admissions, "block_edits": column(0, 0, 0), **rows}


def token(result):
    assert result.device_nanoseconds > 0
    return int.from_bytes(result.tokens, "little")


def test_a_step_is_launched_while_the_last_is_running(tmp_path, shard):
    card, send, results = shard
    card.running.clear()
    for number in range(2):
        send(step=step(number))
        assert card.launches.acquire(timeout=SECONDS)
    card.running.set()
    expected, _ = complete(start_engine(load_backend(tmp_path)), PROMPT, 2)
    assert [token(next(results)), token(next(results))] == expected[-2:]


def test_a_result_comes_before_the_next_steps_masks_are_needed(shard):
    _, send, results = shard
    send(step=step(0))
    send(step=step(1, SAMPLE | MASKED))
    assert next(results).step_id == 0
    send(masks={"step_id": 1, "allowed": [bytes([0, 0b100])]})
    assert token(next(results)) == 10
