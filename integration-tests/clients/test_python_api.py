"""The Python API, as DeepSpeed-MII's programs use it."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pydantic
import pytest
from harness import CHECKOUT, is_running, wait_until

import text_gen as mii
from text_gen.sdk import options, records
from text_gen.sdk.processes import Process

COUNTING = "1, 2, 3,"


@pytest.fixture(autouse=True)
def private_records(tmp_path, monkeypatch):
    """Also stops what a test has left running."""
    monkeypatch.setenv("MII_CACHE_PATH", str(tmp_path))
    yield
    for path in tmp_path.glob("text-gen-*/*/*.json"):
        with contextlib.suppress(mii.DeploymentNotFoundError, mii.StartError, ValueError):
            mii.client(json.loads(path.read_text())["name"]).terminate_server()


@pytest.fixture
def client(server):
    return mii.client(server.url)


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manuals_examples_run_without_torch():
    manual = (CHECKOUT / "docs/python.md").read_text()
    script = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    output = run(script + "import sys; assert 'torch' not in sys.modules")
    assert "[ Paris.]" in output and " 4, 5," in output and '"is_wet"' in output


def test_arguments_mean_what_they_do_in_mii(client):
    [plain] = client(COUNTING, max_new_tokens=6, do_sample=False, temperature=5.0)
    fields = {"generated_text": " 4, 5,", "prompt_length": 8, "generated_length": 6, "finish_reason": "length"}
    assert (plain.to_msg_dict(), str(plain), repr([plain])) == (fields, " 4, 5,", "[ 4, 5,]")
    assert client.generate([COUNTING], max_length=11, max_new_tokens=10**6, do_sample=False).response == [" 4,"]
    [stopped] = client.generate(COUNTING, stop="5,", do_sample=False, return_full_text=True)
    assert (stopped.generated_text, stopped.finish_reason) == (COUNTING + " 4, ", "stop")
    assert client.generate([]) == []

    def sample(**arguments):
        return client.generate("Once", max_new_tokens=12, **arguments).response

    assert sample(seed=1) == sample(seed=1, top_p=0.9, do_sample=True) != sample(seed=1, top_p=1)


def test_streams_add_up_to_the_whole_and_end_with_an_empty_piece(client):
    arguments, pieces = {"max_new_tokens": 6, "do_sample": False}, []
    assert client.generate([COUNTING], streaming_fn=pieces.extend, **arguments) is None
    assert "".join(map(str, pieces)) == " 4, 5," and str(pieces[-1]) == ""
    assert [piece.finish_reason for piece in pieces] == ["none"] * 6 + ["length"]

    async def in_a_running_loop():
        async with client:
            assert client(COUNTING, **arguments) == await client.agenerate(COUNTING, **arguments)
            return [piece async for piece in client.astream(COUNTING, **arguments)]

    assert asyncio.run(in_a_running_loop()) == pieces


def test_a_chat_can_fill_a_pydantic_class(client):
    class Answer(pydantic.BaseModel, extra="forbid"):
        is_wet: bool

    messages = [{"role": "user", "content": "Is the sea wet?"}]
    whole = client.chat(messages, json_schema=Answer, seed=0)
    assert Answer.model_validate_json(whole.generated_text)
    assert "".join(map(str, client.stream(messages, json_schema=Answer, seed=0))) == whole.generated_text


def test_bad_calls_say_what_is_wrong(client):
    with pytest.raises(mii.UnknownArgument, match="Did you mean 'max_new_tokens'"):
        client("a", max_new_token=1)
    with pytest.raises(mii.RequestError, match="`max_length` must be more than the prompt's 8 tokens") as error:
        client(["a", COUNTING], max_length=8)
    assert (error.value.kind, error.value.__notes__) == ("validation", ["This was prompt 1 of 2."])
    with pytest.raises(mii.RequestError, match="`top_p`"):
        list(client.stream("a", top_p=2))
    with pytest.raises(TypeError, match="prompt 1 is a NoneType"):
        client(["a", None])


def test_a_pipeline_takes_a_long_list_in_order_without_overrunning_the_queue(tiny):
    lengths = [1 + number * 7 % 23 for number in range(int(os.environ.get("PIPELINE_PROMPTS", 500)))]
    with mii.pipeline(tiny, api_key="sesame", flags=["--max-concurrent-requests", 16]) as pipe:
        responses = pipe(("w1 " * length for length in lengths), max_new_tokens=1)
        assert [response.prompt_length for response in responses] == lengths
        metrics = httpx.get(f"{pipe.url}/metrics", headers={"Authorization": "Bearer sesame"}, trust_env=False)
        assert 'tgi_request_failure{err="overloaded"} 0' in metrics.text
        for key in [None, "é"]:
            with pytest.raises(mii.RequestError, match="another key"):
                mii.client(pipe.url, api_key=key)("w1")
    with pytest.raises(mii.RequestError, match="has gone"):
        pipe("w1")
    assert not pipe.log.exists()


def test_a_pipeline_keeps_to_the_port_and_key_it_is_given_and_to_the_limit_on_files(tiny):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with mii.pipeline(tiny, port_number=port, flags="--api-key sesame --max-concurrent-requests 200") as pipe:
        assert len(pipe("w1", max_new_tokens=1)) == 1
        script = f"""if True:
            import resource, text_gen
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            print(len(text_gen.client("http://127.0.0.1:{port}", api_key="sesame")(["w1"] * 200, max_new_tokens=1)))
        """
        assert run(script) == "200\n"


def test_a_pipelines_server_and_log_go_with_a_process_that_is_killed(tiny):
    script = f"import text_gen; pipe = text_gen.pipeline({str(tiny)!r}); print(pipe.log, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        log = Path(owner.stdout.readline().decode().strip())
        assert log.is_file()
        family = [process.pid for process in psutil.Process(owner.pid).children(recursive=True)]
        owner.kill()
    assert len(family) == 3
    wait_until(lambda: not any(map(is_running, family)), "the server to go")
    wait_until(lambda: not log.parent.exists(), "the log's folder to go")


def test_the_five_logs_before_the_present_one_are_kept():
    for start in range(8):
        records.rotate_log("name")
        records.path_of("name", ".log").write_text(str(start))
    logs = sorted(records.path_of("name", "").parent.iterdir())
    assert [log.read_text() for log in logs] == list("765432")


def test_a_deployment_outlives_its_script_and_is_found_by_name(tiny):
    name = "../team/my model"
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = holder.getsockname()[1]
        default = f"from text_gen.sdk import deployments; deployments.DEFAULT_PORT = {taken}"
        run(f"{default}; import text_gen as mii; mii.serve({str(tiny)!r}, deployment_name={name!r})")
    client, record = mii.client(name), records.read(name)
    assert httpx.URL(client.url).port != taken and Path(record.log).name == "..%2Fteam%2Fmy%20model.log"
    wait_until(lambda: "Ready at" in Path(record.log).read_text(), "the log")
    with pytest.raises(mii.StartError, match="is in use"):
        mii.serve(tiny, deployment_name=name)

    body = {"prompts": ["w1", "w2 w3"], "max_length": 5, "do_sample": False}
    expected = [response.to_msg_dict() for response in client(**body)]
    assert httpx.post(f"{client.url}/mii/team/model", json=body, trust_env=False).json() == expected
    assert httpx.get(f"{client.url}/healthz", trust_env=False).text == "ok"

    client.terminate_server()
    assert not is_running(record.process.pid)
    with pytest.raises(mii.DeploymentNotFoundError, match="The log of the last one"):
        mii.client(name)


def test_a_record_of_version_1_is_read_and_a_stale_one_signals_nobody():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        fields = {
            "version": 1,
            "name": "n",
            "model": "m",
            "url": "http://127.0.0.1:1",
            "log": "/l",
            "pid": stranger.pid,
        }
        path = records.path_of("n", ".json")
        path.write_text(json.dumps(fields | {"start_time": Process.of(os.getpid()).start_time}))
        with pytest.raises(mii.DeploymentNotFoundError):
            mii.client("n")
        Process(stranger.pid, "an earlier start").stop()
        assert stranger.poll() is None

        path.write_text(json.dumps(fields | {"start_time": Process.of(stranger.pid).start_time, "later": "field"}))
        mii.client("n").terminate_server()
        assert stranger.poll() == -15
    for text, cause in [(json.dumps(fields | {"version": 2}), "later release"), ("{", "cannot be read")]:
        path.write_text(text)
        with pytest.raises(mii.StartError, match=cause):
            mii.client("n")


def test_records_that_others_could_write_are_not_trusted():
    records.path_of("n", ".json").parent.chmod(0o777)
    with pytest.raises(mii.StartError, match="private to you"):
        mii.client("n")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_length": 9999}, "--max-total-tokens is too high\n  why: it is 9999"),
        ({"dtype": "int3"}, "invalid value 'int3'"),
        ({"quantization_mode": "wf6af16"}, "int8"),
        ({"flags": "--api-key --env"}, "--api-key has no value"),
        ({"api_key": ""}, "key is empty"),
        ({"flags": ["--api-key", " "]}, "key is empty"),
        ({"trust_remote_code": "false"}, "not a boolean"),
        ({"deployment_type": "aml"}, "Docker"),
        ({"device_map": {"worker-7": [[0]]}}, "worker-7"),
        ({"device_map": [0, 1]}, "1 replicas of 1 shards"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_failed_start_raises_the_diagnosis(tiny, given, cause):
    with pytest.raises(mii.StartError, match=cause):
        mii.serve(tiny, **given)


@pytest.mark.parametrize(
    "given",
    [{"api_key": "-k"}, {"flags": "--api-key=-k"}, {"api_key": "other", "flags": ["--api-key=x", "--api-key=-k"]}],
)
def test_a_key_is_in_no_command_line_however_it_is_given(given):
    plan = options.plan("a/b", given)
    assert (plan.variables, plan.flags) == ({"API_KEY": "-k"}, options.plan("a/b", {}).flags)


def test_miis_options_become_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    (hostfile := tmp_path / "hostfile").write_text("# GPUs\nlocalhost slots=4\n")
    config = {"model_config": {"model_name_or_path": "a/b", "tensor_parallel": 2}, "hostfile": hostfile}
    given = {"replica_num": 2, "device_map": [[2, 3], [0, 1]], "enable_restful_api": True, "torch_dist_port": 1}
    with pytest.warns(UserWarning, match="torch_dist_port"):
        plan = options.plan(None, options.merged(config, given))
    assert plan.flags == ["--model-id=a/b", "--num-shard=2", "--num-replicas=2", "--hostname=127.0.0.1"]
    assert (plan.name, plan.port, plan.variables) == ("a/b-mii-deployment", 51080, {"CUDA_VISIBLE_DEVICES": "6,7,4,5"})

    hostfile.write_text("worker-7 slots=4\n")
    with pytest.raises(mii.StartError, match=r"worker-7\n  fix: .*ray_address"):
        mii.serve(mii_config=config)
    assert options.plan("a/b", {"served_model_name": "cd"}).flags[-1] == "--served-model-name=cd"
    assert options.plan("a/b", {"served_model_name": ["c", "d"]}).flags[-2:] == [
        f"--served-model-name={n}" for n in "cd"
    ]
    assert "--ray-address=auto" in options.plan("a/b", {"ray_address": "auto"}).flags
    with pytest.raises(mii.StartError, match="Ray chooses the GPUs"):
        mii.serve("a/b", ray_address="auto", device_map=0)
    with pytest.raises(mii.UnknownArgument, match="tensor_parallel"):
        mii.serve("a/b", tensor_paralel=2)
    for name, value in {"WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    other_rank = mii.pipeline("a/b")
    assert other_rank(["a"]) == list(other_rank.stream("a")) == [] and str(other_rank.chat("a")) == ""
