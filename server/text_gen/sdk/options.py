"""MII's options, as launcher flags."""

import os
import shlex
import socket
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from text_gen.sdk.errors import check_names, refusal

DEFAULT_PORT = 50050
_GATEWAY_PORT = 51080
_HOSTFILE = "/job/hostfile"
_FLAGS = {
    "tensor_parallel": "--num-shard",
    "replica_num": "--num-replicas",
    "max_length": "--max-total-tokens",
    "tokenizer": "--tokenizer-id",
    "hostname": "--hostname",
    "revision": "--revision",
    "device": "--device",
    "dtype": "--dtype",
    "quantize": "--quantize",
    "kv_cache_dtype": "--kv-cache-dtype",
    "draft_model": "--draft-model",
    "ray_address": "--ray-address",
    "lora_directory": "--lora-directory",
    "max_loras": "--max-loras",
    "max_lora_rank": "--max-lora-rank",
}
_UNUSED = {
    "inference_engine_config",
    "instance_type",
    "profile_model_time",
    "replica_configs",
    "restful_processes",
    "sync_debug",
    "task",
    "torch_dist_port",
    "version",
    "zmq_port_number",
}


class Options(TypedDict, total=False):
    tensor_parallel: int
    replica_num: int
    device_map: str | int | Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Sequence[Sequence[int]]]
    hostfile: str | os.PathLike[str]
    deployment_name: str
    max_length: int | None
    tokenizer: str | os.PathLike[str] | None
    port_number: int
    enable_restful_api: bool
    restful_api_host: str
    restful_api_port: int
    quantization_mode: str | None
    deployment_type: str
    # The rest are text-gen's own.
    hostname: str
    api_key: str
    revision: str
    trust_remote_code: bool
    device: str
    dtype: str
    quantize: str
    kv_cache_dtype: str
    draft_model: str | os.PathLike[str]
    ray_address: str
    served_model_name: str | Sequence[str]
    # By name, or a list of sources that are their own names.
    lora_adapters: Mapping[str, str | os.PathLike[str]] | Sequence[str | os.PathLike[str]] | str | os.PathLike[str]
    lora_directory: str | os.PathLike[str]
    max_loras: int
    max_lora_rank: int
    # Any others of the launcher's.
    flags: str | Sequence[str | int | float]


@dataclass(frozen=True)
class Plan:
    model: str
    name: str
    flags: list[str]
    # None if the caller did not choose.
    port: int | None
    # The option that stands for `--port`, which the caller cannot pass as a flag.
    port_option: str
    variables: dict[str, str] = field(repr=False)


def default_name(model: str) -> str:
    # A file keeps its own name, since in the Hub's cache it is a link to a hash.
    path = Path(model)
    return f"{path.resolve().name if path.is_dir() else path.name if path.is_file() else model}-mii-deployment"


def merged(*sources: Mapping[str, Any] | None) -> dict[str, Any]:
    """Later ones win. MII's own config nests the model's."""
    options: dict[str, Any] = {}
    for source in filter(None, sources):
        options |= {**source.get("model_config", {}), **source}
    options.pop("model_config", None)
    return {name: value for name, value in options.items() if value is not None}


def plan(model: str | os.PathLike[str] | None, given: dict[str, Any]) -> Plan:
    given = dict(given)
    configured = given.pop("model_name_or_path", None)
    if not (model := os.fspath(model or configured or "")):
        raise TypeError("Give a model: a Hub id, a folder or a GGUF file")
    check_names(given, {*Options.__annotations__, *_UNUSED})
    if unused := sorted(_UNUSED & given.keys()):
        warnings.warn(f"text-gen has no use for {', '.join(unused)}", stacklevel=3)
    _refuse_unsupported(given)

    variables = _overridden_variables(given)
    given = {"tensor_parallel": int(os.environ.get("WORLD_SIZE", 1)), "replica_num": 1, **given}
    given.setdefault("hostname", "127.0.0.1")
    port_option = "port_number"
    if given.get("enable_restful_api"):
        # There is one port, and clients learn it from the record. Callers of the gateway do not, so it cannot move.
        port_option = "restful_api_port"
        given.setdefault(port_option, _GATEWAY_PORT)
        given["hostname"] = _address(given.get("restful_api_host", given["hostname"]))
    flags = [f"--model-id={model}", *(f"{flag}={given[name]}" for name, flag in _FLAGS.items() if name in given)]
    names = given.get("served_model_name", [])
    flags += [f"--served-model-name={name}" for name in ([names] if isinstance(names, str) else names)]
    flags += [f"--lora-adapters={entry}" for entry in _adapters(given.get("lora_adapters", []))]
    flags += ["--trust-remote-code"] * bool(given.get("trust_remote_code"))
    others = given.get("flags", [])
    others, key = _without_key(shlex.split(others) if isinstance(others, str) else map(str, others))
    flags += others
    # As in the launcher, the flag wins.
    key = given.get("api_key") if key is None else key
    if key is not None:
        if not key.strip():
            raise refusal("The API key is empty", "a secret may have failed to load", "Give one, or leave it out")
        variables["API_KEY"] = key
    if (devices := given.get("device_map", "auto")) != "auto":
        if "ray_address" in given:
            raise refusal("device_map cannot be used with ray_address", "Ray chooses the GPUs", "Leave it out")
        variables["CUDA_VISIBLE_DEVICES"] = _visible_devices(devices, given["replica_num"], given["tensor_parallel"])
    name = given.get("deployment_name") or default_name(model)
    return Plan(model, name, flags, given.get(port_option), port_option, variables)


def _adapters(given: Any) -> list[str]:
    if not isinstance(given, Mapping):
        return [os.fspath(source) for source in ([given] if isinstance(given, str | os.PathLike) else given)]
    for name, source in given.items():
        if "=" in name or "," in f"{name}{source}":
            why = "the launcher's list is separated by commas, and a name ends at the first ="
            raise refusal(f"Cannot pass the adapter {name!r}", why, "Rename it, or link to its folder")
    return [f"{name}={os.fspath(source)}" for name, source in given.items()]


def _overridden_variables(given: dict[str, Any]) -> dict[str, str]:
    """Unsets, by making them empty, the inherited variables that would undo an argument which no flag can state."""
    names = []
    if "trust_remote_code" in given:
        names += ["TRUST_REMOTE_CODE", "HF_MODEL_TRUST_REMOTE_CODE"]
    if "tensor_parallel" in given:
        names += ["SHARDED"]
    if given.get("device_map", "auto") != "auto":
        names += ["DEVICE", "TEXT_GEN_RAY_ADDRESS", "RAY_CPUS", "RAY_WAIT"]
    return {name: "" for name in names if name in os.environ}


def _without_key(flags: Iterable[str]) -> tuple[list[str], str | None]:
    """The client has to know the key, and other users can read a command line."""
    rest, key, words = [], None, iter(flags)
    for word in words:
        name, equals, value = word.partition("=")
        if name != "--api-key":
            rest.append(word)
            continue
        key = value if equals else next(words, "")
        if not key or (key.startswith("-") and not equals):
            raise refusal("--api-key has no value", "flags names it without a key", "Give it one, or leave it out")
    return rest, key


def _refuse_unsupported(given: dict[str, Any]) -> None:
    if (trust := given.get("trust_remote_code", False)) not in (True, False):
        why = 'a text such as "false" would count as true'
        raise refusal(f"trust_remote_code={trust!r} is not a boolean", why, "Pass True or False")
    if mode := given.get("quantization_mode"):
        raise refusal(
            f"quantization_mode={mode!r} is not supported",
            "text-gen has other formats",
            "Pass quantize='int8' or 'int4'",
        )
    if not str(kind := given.get("deployment_type", "local")).lower().endswith("local"):
        raise refusal(
            f"deployment_type={kind!r} is not supported",
            "text-gen writes no scripts for Azure",
            "Deploy its Docker image",
        )
    if not isinstance(given.get("tokenizer", ""), str | os.PathLike):
        raise refusal(
            "The tokenizer cannot be an object",
            "another process tokenizes",
            "Save it with save_pretrained, and pass that folder",
        )
    hostfile = Path(given.get("hostfile", _HOSTFILE))
    # One that merely lies at MII's default path must not bar the way that its refusal points to.
    if hostfile.is_file() and ("hostfile" in given or "ray_address" not in given):
        lines = [line.partition("#")[0].split() for line in hostfile.read_text(encoding="utf-8-sig").splitlines()]
        _refuse_other_hosts([words[0] for words in lines if words], str(hostfile))


def _refuse_other_hosts(hosts: Sequence[str], source: str) -> None:
    own = {"localhost", "127.0.0.1", "::1", socket.gethostname(), socket.gethostname().partition(".")[0]}
    if others := [host for host in hosts if host not in own]:
        remedy = "Start Ray on those hosts, and pass ray_address and replica_num in its place: see docs/ray.md"
        raise refusal("text-gen does not log in to other hosts", f"{source} names {', '.join(others)}", remedy)


def _visible_devices(given: Any, replicas: int, shards: int) -> str:
    """In the order in which the launcher deals them out: all of the first replica's, and then the next one's."""
    groups = given
    if isinstance(groups, Mapping):
        _refuse_other_hosts(list(groups), "device_map")
        groups = [group for host in groups.values() for group in host]
    groups = [groups] if isinstance(groups, int) else groups
    groups = [groups] if all(isinstance(one, int) for one in groups) else groups
    if isinstance(given, str) or [len(group) for group in groups] != [shards] * replicas:
        why = f"it is {given!r}, and there are to be {replicas} replicas of {shards} shards"
        raise refusal("device_map does not fit", why, "Give a list of GPUs for each replica, or leave it out")
    indexes = [index for group in groups for index in group]
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return ",".join(map(str, indexes))
    visible = [entry for entry in listed.split(",") if entry]
    if not all(0 <= index < len(visible) for index in indexes):
        why = f"it is {given!r}, and CUDA_VISIBLE_DEVICES lists {len(visible)} GPUs"
        raise refusal("device_map does not fit", why, "Count from 0 among those that are listed")
    return ",".join(visible[index] for index in indexes)


def _address(host: str) -> str:
    """The launcher takes only addresses."""
    try:
        return host if ":" in host else socket.gethostbyname(host)
    except OSError as error:
        raise refusal(f"Cannot listen on {host}", str(error), "Pass an IP address as restful_api_host") from None
