"""The shard's service, called as the router calls it."""

import threading
from queue import SimpleQueue
from urllib.parse import quote

import grpc
import numpy as np
import pytest
from checkpoints import random_ids, save_tiny
from driving import complete, load_backend, load_cuda, start_engine
from families import save_case

from text_gen import _native
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.checkpoint.generation import GenerationConfig, SamplingDefaults
from text_gen.engine.messages import MASKED, SAMPLE
from text_gen.errors import Failure
from text_gen.proto import shard_pb2, shard_pb2_grpc
from text_gen.shard.service import Service

PROMPT = random_ids(5)
SECONDS = 60


class SlowDevice(StandInDevice):
    """Its results arrive only while `running` is set."""

    def __init__(self):
        super().__init__()
        self.running, self.launches = threading.Event(), threading.Semaphore(0)
        self.running.set()

    def download(self, values):
        download = super().download(values)
        self.launches.release()
        return lambda: self.running.wait(SECONDS) and download()


class Caller:
    """Plays the router."""

    def __init__(self, service, channel):
        self.service, self.channel, self.requests = service, channel, SimpleQueue()
        self._stub = shard_pb2_grpc.ShardStub(channel)

    def start(self, version=_native.VERSION, **fields):
        request = shard_pb2.StartRequest(version=version, max_step_tokens=8, slots=2, tokenizer_size=211, **fields)
        return self._stub.Start(request, timeout=SECONDS)

    def run(self):
        self.start()
        return self._stub.Run(iter(self.requests.get, None), timeout=SECONDS)

    def send(self, **message):
        self.requests.put(shard_pb2.RunRequest(**message))

    def finish(self):
        self.requests.put(None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def call(tmp_path_factory, request):
    def call(backend, is_driver=True, **generation):
        service = Service(backend, GenerationConfig(**generation), is_driver=is_driver)
        # gRPC reads an address as a URI, in which these characters mean something.
        socket = tmp_path_factory.mktemp("s") / "%41?#"
        assert service.listen(socket) == f"unix://{socket}" and socket.is_socket()
        channel = grpc.insecure_channel(f"unix:{quote(str(socket))}")
        caller = Caller(service, channel)
        request.addfinalizer(channel.close)
        request.addfinalizer(caller.finish)
        return caller

    return call


@pytest.fixture(params=["cpu", "cuda"])
def backend(request, folder, without_triton):
    """One whose steps are done when their launch returns, and one that runs behind the host."""
    return load_backend(folder) if request.param == "cpu" else load_cuda(folder, device=SlowDevice())


def column(*values):
    return np.array(values, "<u4").tobytes()


def step(number, flags=SAMPLE, slot=0, **settings):
    rows = {"id": number, "slots": column(slot), "flags": bytes([flags])}
    if number:
        return rows | {"starts": column(4 + number), "counts": column(1)}
    sampling = {"repetition_penalty": 1, "top_p": 1, "typical_p": 1} | settings
    admissions = [{"tokens": column(*PROMPT), "prompt_length": 5, "sampling": sampling}]
    return rows | {
        "admissions": admissions,
        "block_edits": column(0, 0, 0, 0),
        "starts": column(0),
        "counts": column(5),
    }


def token(result):
    assert result.device_nanoseconds > 0
    return int.from_bytes(result.tokens, "little")


def test_the_start_gives_the_end_ids_and_only_the_defaults_that_are_set(folder, call):
    defaults = SamplingDefaults(temperature=0, top_k=5, bad_words=((3, 4),))
    started = call(load_backend(folder), end_ids=(7, 2), sampling=defaults).start(tokenizer_eos_token_ids=[2, 9])
    assert started.eos_token_ids == [7, 2, 9]
    assert started.sampling_defaults == shard_pb2.SamplingDefaults(temperature=0, top_k=5, bad_words=[{"ids": [3, 4]}])


def test_the_start_describes_the_cache(tmp_path, call):
    started = call(load_backend(save_case(tmp_path, "gemma2"))).start(cache_tokens=65)
    assert started.cache_groups == [shard_pb2.CacheGroup(kind="WINDOW", window=20), shard_pb2.CacheGroup(kind="FULL")]
    assert (started.block_size, started.pool_blocks, started.can_verify_drafts) == (32, [6], True)


def test_a_row_with_drafts_yields_several_tokens(folder, call):
    expected = complete(start_engine(load_backend(folder)), PROMPT, 3)[0][5:]
    caller = call(load_backend(folder))
    results, drafts = caller.run(), column(*expected[:2], expected[2] ^ 1)
    caller.send(step=step(0, top_n=1) | {"counts": column(8), "draft_counts": column(3), "drafts": drafts})
    result = next(results)
    assert (result.tokens, result.token_counts) == (column(*expected), column(3))
    assert [top.ids[0] for top in result.details[0].top] == expected


def test_bans_and_raw_logprobs_reach_the_sampler(call, backend):
    caller = call(backend)
    results = caller.run()
    bans = {"allowed_token_ids": [3, 4, 5], "bad_words": [{"ids": [3]}], "stop_token_ids": [5], "min_new_tokens": 1}
    caller.send(step=step(0, **bans))
    caller.send(step=step(0, **bans, raw_logprobs=True))
    caller.send(step=step(0, **bans | {"allowed_token_ids": [3, 5]}))
    adjusted, raw, barred = (next(results) for _ in range(3))
    assert token(adjusted) == token(raw) == 4
    assert np.frombuffer(adjusted.logprobs, "<f4")[0] == 0 and np.frombuffer(raw.logprobs, "<f4")[0] < -1
    assert "allow no next token" in barred.errors[0].message and not barred.errors[0].spoils_cache


def test_a_step_is_launched_while_the_last_is_running(folder, call, without_triton):
    device = SlowDevice()
    caller = call(load_cuda(folder, device=device))
    results = caller.run()
    device.launches = threading.Semaphore(0)
    device.running.clear()
    for number in range(2):
        caller.send(step=step(number))
        assert device.launches.acquire(timeout=SECONDS)
    device.running.set()
    caller.finish()
    expected, _ = complete(start_engine(load_backend(folder)), PROMPT, 2)
    assert list(map(token, results)) == expected[-2:]


def test_a_result_comes_before_the_next_steps_masks_which_may_be_huge(call, backend):
    caller = call(backend)
    results = caller.run()
    caller.send(step=step(0))
    caller.send(step=step(1, SAMPLE | MASKED))
    assert next(results).step_id == 0
    # Past gRPC's usual limit of 4 MiB, and past the window.
    caller.send(masks={"step_id": 1, "allowed": [bytes([0, 0b100]) + bytes(20 << 20)]})
    caller.finish()
    assert list(map(token, results)) == [10]


def test_the_call_ends_when_the_router_leaves_without_sending_the_masks(call, backend):
    caller = call(backend)
    results = caller.run()
    caller.send(step=step(0, SAMPLE | MASKED))
    caller.finish()
    assert list(results) == [] and results.code() == grpc.StatusCode.OK


def test_the_other_ranks_send_no_result(call, backend):
    caller = call(backend, is_driver=False)
    results = caller.run()
    caller.send(step=step(0))
    caller.finish()
    assert list(results) == [] and results.code() == grpc.StatusCode.OK


def test_a_fault_in_a_step_reaches_the_thread_that_waits(call, backend):
    caller = call(backend)
    results = caller.run()
    caller.send(step=step(0, slot=99))
    with pytest.raises(IndexError):
        caller.service.wait()
    results.cancel()


def test_a_refusal_says_why_and_the_shard_goes_on(folder, call):
    caller = call(load_backend(folder))
    with pytest.raises(grpc.RpcError) as refusal:
        caller.start("0.0.0 é\n")
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert f"the router is version 0.0.0 é\n and the shard is version {_native.VERSION}" in refusal.value.details()
    caller.start()


def test_a_shard_that_cannot_listen_says_why(folder, tmp_path_factory, capfd):
    service = Service(load_backend(folder), GenerationConfig(), is_driver=True)
    with pytest.raises(Failure, match=r"Cannot listen on .*absent/shard"):
        service.listen(tmp_path_factory.mktemp("s") / "absent/shard")
    assert "No such file or directory" in capfd.readouterr().err


def test_a_message_that_cannot_be_read_ends_the_call_with_the_reason(folder, call):
    caller = call(load_backend(folder))
    results = caller.channel.stream_stream("/text_gen.v1.Shard/Run")(iter([b"\xff"]), timeout=SECONDS)
    assert results.code() == grpc.StatusCode.INTERNAL and "deserializing" in results.details()
