"""`make test-docker`: builds the real Dockerfile, and serves the model from a container.

It takes long, so the file's name keeps it out of `make test`. VARIANT=cuda builds the other variant, and
FLASH_ATTN_CUDA_ARCHS=90 adds flash-attn to it.
"""

import contextlib
import json
import os
import shutil
import ssl
import subprocess

import httpx
import pytest
from harness import CHECKOUT, SMOL, START_SECONDS, wait_until

SECONDS = 3600
VARIANT = os.environ.get("VARIANT", "cpu")
FLASH_ATTN_CUDA_ARCHS = os.environ.get("FLASH_ATTN_CUDA_ARCHS", "")
QUESTION = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 2}}
pytestmark = pytest.mark.timeout(2 * SECONDS)


def docker(*arguments, **options):
    command = ["docker", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=SECONDS, **options).stdout


def succeeds(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True, timeout=SECONDS).returncode == 0


def make_bases(folder):
    """For a machine with no image registry: Debian from its packages, with this machine's Rust and certificates."""
    runtime, builder = "text-gen-test-runtime", "text-gen-test-builder"
    if not succeeds("image", "inspect", runtime):
        certificates = ssl.get_default_verify_paths().cafile
        hook = f"upload {certificates} /etc/ssl/host.pem"
        options = ["--variant=apt", "--include=ca-certificates", f"--customize-hook={hook}"]
        subprocess.run(["mmdebstrap", *options, "bookworm", folder / "root.tar"], check=True, timeout=SECONDS)
        trust = [f"--change=ENV {name}=/etc/ssl/host.pem" for name in ("PIP_CERT", "CARGO_HTTP_CAINFO")]
        docker("import", *trust, "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin", folder / "root.tar", runtime)
    if not succeeds("image", "inspect", builder):
        toolchain = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
        shutil.copytree(toolchain, folder / "builder/rust", ignore=shutil.ignore_patterns("share"))
        (folder / "builder/Dockerfile").write_text(
            f"FROM {runtime}\nCOPY rust /usr/local\n"
            "RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev\n"
        )
        docker("build", "--network=host", "--tag", builder, folder / "builder")
    return {"BUILDER_BASE": builder, "RUNTIME_BASE": runtime, "TORCH_INDEX": "https://pypi.org/simple"}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    arguments = {} if succeeds("pull", "debian:bookworm-slim") else make_bases(tmp_path_factory.mktemp("bases"))
    arguments |= {"VARIANT": VARIANT, "FLASH_ATTN_CUDA_ARCHS": FLASH_ATTN_CUDA_ARCHS}
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    docker("build", "--network=host", *flags, "--tag", tag := f"text-gen-test:{VARIANT}", CHECKOUT)
    return tag


@pytest.fixture(scope="module")
def data(smol_folder, tmp_path_factory):
    """A volume for `/data` that has the model, and that any user can read."""
    folder, repository = tmp_path_factory.mktemp("data"), smol_folder.parent.parent
    shutil.copytree(repository / "refs", folder / "hub" / repository.name / "refs")
    shutil.copytree(smol_folder, folder / "hub" / repository.name / "snapshots" / smol_folder.name)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


@contextlib.contextmanager
def container(*arguments, port=80):
    """Yields the address of a healthy container, which must then stop cleanly."""
    name = docker("run", "--detach", f"--publish=127.0.0.1::{port}", "--health-interval=1s", *arguments).strip()

    def state():
        return json.loads(docker("inspect", "--format={{json .State}}", name))

    try:
        wait_until(
            lambda: not (now := state())["Running"] or now["Health"]["Status"] == "healthy", "health", START_SECONDS
        )
        assert state()["Running"]
        yield f"http://{docker('port', name, port).strip()}"
        docker("stop", name)
        assert state()["ExitCode"] == 0
    finally:
        print(docker("logs", name, stderr=subprocess.STDOUT))
        docker("rm", "--force", name)


def assert_answers(url):
    reply = httpx.post(f"{url}/generate", json=QUESTION, timeout=60, trust_env=False)
    assert reply.json() == {"generated_text": " Paris."}


def test_two_shards_as_any_user_on_a_read_only_root(image, data):
    options = ["--user=12345:12345", "--read-only", f"--volume={data}:/data:ro", "--env=HF_HUB_OFFLINE=1"]
    with container(*options, image, "--model-id", SMOL, "--num-shard", 2) as url:
        assert_answers(url)


def test_variables_alone_in_a_pod(image, data):
    [snapshot] = data.glob("hub/*/snapshots/*")
    options = ["--env=HOSTNAME=text-gen-7d9f8b6c5-x2k4q", "--env=MAX_TOTAL_TOKENS=2048"]
    with container(*options, f"--volume={snapshot}:/repository:ro", image) as url:
        assert_answers(url)
        assert httpx.get(f"{url}/info", trust_env=False).json()["max_total_tokens"] == 2048


def test_a_cache_of_tgi_2_and_a_port_flag_under_an_init_process(image, data):
    options = ["--init", f"--volume={data / 'hub'}:/data", "--env=HF_HUB_OFFLINE=1", f"--env=MODEL_ID={SMOL}"]
    with container(*options, image, "--port", 8000, port=8000) as url:
        assert_answers(url)


def test_as_vertex_ai_starts_it(image, data):
    variables = {"MODEL_ID": SMOL, "HF_HUB_OFFLINE": 1, "AIP_HTTP_PORT": 7080, "AIP_PREDICT_ROUTE": "/v1/m:predict"}
    options = [f"--env={name}={value}" for name, value in variables.items()]
    with container(*options, f"--volume={data}:/data", image, port=7080) as url:
        reply = httpx.post(f"{url}/v1/m:predict", json={"instances": [QUESTION]}, timeout=60, trust_env=False)
        assert reply.json() == {"predictions": [" Paris."]}


def test_as_sagemaker_starts_it(image, data):
    options = [f"--env=HF_MODEL_ID={SMOL}", "--env=HF_HUB_OFFLINE=1", f"--volume={data}:/data"]
    with container(*options, image, "serve", port=8080) as url:
        assert httpx.get(f"{url}/ping", trust_env=False).status_code == 200
        [reply] = httpx.post(f"{url}/invocations", json=QUESTION, timeout=60, trust_env=False).json()
        assert reply == {"generated_text": "The capital of France is Paris."}


def test_the_health_check_fails_without_a_server(image):
    _, program, *arguments = json.loads(docker("inspect", "--format={{json .Config.Healthcheck.Test}}", image))
    with pytest.raises(subprocess.CalledProcessError) as failure:
        docker("run", "--rm", "--network=none", f"--entrypoint={program}", image, *arguments, stderr=subprocess.STDOUT)
    assert failure.value.stdout == "The router is not running\n"


def test_only_the_cuda_variant_has_a_compiler(image):
    def has(program):
        return succeeds("run", "--rm", "--network=none", "--entrypoint=sh", image, "-c", f"command -v {program}")

    assert (has("python"), has("cargo"), has("gcc")) == (True, False, VARIANT == "cuda")
