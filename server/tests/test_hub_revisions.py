"""What is served is the revision that was asked for, whole, whatever the cache holds and the Hub does."""

import json
import shutil
import threading
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest
from checkpoints import edit_json, save_tiny
from huggingface_hub import constants
from stand_in_hub import MODEL, serving

from text_gen.check.memory import Machine
from text_gen.check.run import check
from text_gen.checkpoint import hub_requests
from text_gen.checkpoint.borrowed_code import borrowed_code, with_code
from text_gen.checkpoint.find import find, locate
from text_gen.checkpoint.wanted import Wanted
from text_gen.errors import Failure
from text_gen.options import CheckOptions

OLD, NEW = "a" * 40, "b" * 40
TEMPLATE, WEIGHTS = "chat_template.jinja", "model.safetensors"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def hub(tmp_path, tiny, monkeypatch):
    """The client in this process asks it. Pauses between tries are noted in `pauses`, and not waited for."""
    with serving(tmp_path, tiny) as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        hub.pauses = []
        monkeypatch.setattr(hub_requests, "time", SimpleNamespace(sleep=hub.pauses.append, time=time.time))
        hub.files[TEMPLATE] = b"hello"
        yield hub


def refuse_once(hub, status, **headers):
    pending = [True]

    def refuse(_):
        hub.refusals, hub.headers = ({"/": (status, "")}, headers) if pending and pending.pop() else ({}, {})

    hub.before_reply = refuse


def forget_listings(hub):
    """As in a cache that transformers has filled."""
    shutil.rmtree(next(hub.home.rglob("listings")))


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("name", [TEMPLATE, "generation_config.json", WEIGHTS])
def test_a_file_that_a_pinned_commit_lacks_is_fetched(hub, name, is_listed):
    path = find(MODEL, OLD).folder / name
    path.resolve().unlink()
    if not is_listed:
        forget_listings(hub)
    assert find(MODEL, OLD).sha == OLD and path.read_bytes() == hub.files[name]
    hub.requests.clear()
    assert find(MODEL, OLD).sha == OLD and hub.requests == []


@pytest.mark.parametrize("revision", [None, OLD])
def test_a_partial_snapshot_is_not_served_without_the_hub(hub, monkeypatch, revision):
    (find(MODEL).folder / TEMPLATE).unlink()
    hub.refusals["/"] = (503, "")
    with pytest.raises(Failure, match="status 503"):
        find(MODEL, revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Failure, match=f"commit {OLD} lacks {TEMPLATE}, and HF_HUB_OFFLINE is set"):
        find(MODEL, revision)


def test_the_clients_own_list_of_files_counts_too(hub, monkeypatch):
    hub.files["train.py"] = b""
    snapshot = find(MODEL).folder
    forget_listings(hub)
    (trees := snapshot.parents[1] / "trees").mkdir()
    listed = {name: {"size": 1, "blob_id": "0"} for name in hub.files}
    (trees / f"{OLD}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (snapshot / "train.py").unlink()
    assert find(MODEL).sha == OLD
    (snapshot / "generation_config.json").unlink()
    assert locate(MODEL, wanted=Wanted(weights=False, config=False)).sha == OLD
    with pytest.raises(Failure, match=r"lacks generation_config\.json, train\.py,"):
        find(MODEL, trust_remote_code=True)


@pytest.mark.parametrize("has_copy", [True, False])
@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (429, {"Retry-After": "7"}, 7),
        (429, {"RateLimit": '"api";r=0;t=200'}, 200),
        (429, {"Retry-After": formatdate(0, usegmt=True)}, 0),
        (429, {}, 1),
        (503, {"Retry-After": "soon"}, 1),
    ],
)
def test_one_refusal_is_waited_out_with_or_without_a_copy(hub, has_copy, status, headers, pause):
    if has_copy:
        find(MODEL)
    hub.sha = NEW
    refuse_once(hub, status, **headers)
    assert (find(MODEL).sha, hub.pauses) == (NEW, [pause])


def test_an_answer_that_comes_too_late_is_asked_for_again(hub, monkeypatch):
    find(MODEL)
    hub.sha, asked_again = NEW, threading.Event()
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 2)
    hub.before_reply = lambda _: asked_again.wait(60) if len(hub.requests) == 1 else asked_again.set()
    assert find(MODEL).sha == NEW


@pytest.mark.parametrize(
    ("status", "headers"),
    [(429, {}), (429, {"Retry-After": "1"}), (429, {"Retry-After": "3600"}), (401, {}), (404, {})],
)
def test_a_hub_that_refuses_is_not_unreachable(hub, status, headers):
    find(MODEL)
    hub.refusals, hub.headers = {"/": (status, "")}, headers
    with pytest.raises(Failure, match=f"To serve the cached commit {OLD} as it is, set HF_HUB_OFFLINE=1"):
        find(MODEL)
    assert sum(hub.pauses) <= 5


def test_a_current_copy_is_served_although_a_file_that_it_does_not_need_cannot_be_fetched(hub):
    """As with a read-only cache that transformers has filled, or a gated model and no token."""
    find(MODEL)
    hub.files["train.py"], hub.refusals["train.py"] = b"", (401, "GatedRepo")
    assert find(MODEL).sha == OLD
    with pytest.raises(Failure, match="gated"):
        find(MODEL, trust_remote_code=True)


def test_without_a_hub_the_log_names_the_cached_commit(hub, caplog):
    find(MODEL)
    hub.shutdown()
    hub.server_close()
    assert find(MODEL).sha == OLD and hub.pauses == [1, 2]
    assert f"The Hub cannot be reached, so the cached commit {OLD} of {MODEL} is used" in caplog.text


def test_weights_that_another_commit_brought_are_no_download(hub, tmp_path):
    def planned():
        return check(locate(MODEL), CheckOptions(model=MODEL), Machine(1 << 34), tmp_path).plan.download_bytes

    find(MODEL)
    hub.sha, hub.sizes[WEIGHTS] = NEW, 1 << 60
    assert planned() == 0
    hub.sha, hub.sizes, hub.files[WEIGHTS] = "c" * 40, {}, hub.files[WEIGHTS][:-3] + b"new"
    assert planned() == len(hub.files[WEIGHTS])


def with_config(hub, **fields):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | fields).encode()


@pytest.mark.parametrize("first_revision", [None, OLD])
@pytest.mark.parametrize("change", ["own.py", "other.py", "auto_map"])
def test_changed_code_needs_a_revision(hub, caplog, change, first_revision):
    caplog.set_level("INFO")
    hub.files["own.py"] = b"# read"
    with_config(hub, auto_map={"AutoConfig": "own.One"})
    find(MODEL, first_revision, trust_remote_code=True)
    assert f"Trusting the code of {MODEL} at commit {OLD}" in caplog.text
    hub.sha = NEW
    if change == "auto_map":
        with_config(hub, auto_map={"AutoConfig": "own.Another"})
    else:
        hub.files[change] = b"# unread"
    for _ in range(2):
        with pytest.raises(Failure, match=f"{NEW} differs from the cached commit {OLD} in `?{change}"):
            find(MODEL, trust_remote_code=True)
    assert find(MODEL, NEW, trust_remote_code=True).sha == NEW


def test_a_new_commit_with_the_same_code_needs_none(hub):
    hub.files["own.py"] = b"# read"
    with_config(hub, auto_map={"AutoConfig": "own.One"})
    find(MODEL, trust_remote_code=True)
    hub.sha, hub.files[TEMPLATE] = NEW, b"goodbye"
    assert find(MODEL, trust_remote_code=True).sha == NEW


def test_a_start_refuses_changed_code_before_it_runs(hub, tmp_path):
    find(MODEL)
    hub.sha, hub.files["own.py"] = NEW, f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    with_config(hub, model_type="own", auto_map={"AutoConfig": "own.One"})
    assert hub.prepare({"trust_remote_code": True})[-1]["what"] == f"The code that comes with {MODEL} has changed"
    assert not (tmp_path / "ran").exists()


def test_code_from_another_repository_is_fetched_once_and_held_to_the_same_rule(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "borrower")
    edit_json(folder / "config.json", auto_map={"AutoConfig": f"{MODEL}--own.One"})
    hub.files = {"own.py": b"# read"}
    served = with_code(locate(str(folder)), borrowed_code(folder), tmp_path).folder
    assert json.loads((served / "config.json").read_text())["auto_map"] == {"AutoConfig": "own.One"}
    assert (served / "own.py").read_bytes() == b"# read"
    hub.sha, hub.files["own.py"] = NEW, b"# unread"
    with pytest.raises(Failure, match=f"{NEW} differs from the cached commit {OLD} in own.py.*hf download {MODEL}"):
        borrowed_code(folder)


@pytest.mark.parametrize("named", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_the_ones_fetched(hub, monkeypatch, named):
    hub.files["tuned.safetensors"] = b"tuned"
    hub.files["tuned.safetensors.index.json"] = b'{"weight_map": {"a": "tuned.safetensors"}}'
    with_config(hub, transformers_weights=named)
    assert Path(find(MODEL).folder, "tuned.safetensors").read_bytes() == b"tuned" and WEIGHTS not in hub.downloaded
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find(MODEL).weight_files() == ["tuned.safetensors"]


def test_an_adapter_beside_the_weights_is_not_overlooked_in_a_cache_that_lacks_it(hub):
    find(MODEL, OLD)
    forget_listings(hub)
    hub.files["adapter_config.json"] = b"{}"
    assert "adapter_config.json" in find(MODEL, OLD).present
