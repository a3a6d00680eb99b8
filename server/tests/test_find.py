"""Finding a model: in a folder, on a stand-in Hub on loopback, and in the cache."""

import io
import json
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
from checkpoints import load_reference, save_tiny
from stand_in_hub import MODEL, TOKEN, serving

from text_gen.checkpoint.find import find
from text_gen.errors import Failure

NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "chat_template.jinja": b"hello",
    "model.safetensors.index.json": b'{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}',
    "one.safetensors": b"1" * 3000,
    "two.safetensors": b"2" * 5000,
}
LAST = "model-00002-of-00002.safetensors"


def save(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        if content is not None:
            (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("spelling", ["my model", "my model/", "./my model", "~/my model", "link"])
def test_a_folder_is_found_however_it_is_spelled(tmp_path, monkeypatch, spelling):
    folder = save(tmp_path / "my model", NEEDED)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    found = find(spelling)
    assert found.folder.is_absolute() and found.folder.samefile(folder)
    assert (found.id, found.sha) == (spelling.rstrip("/"), None)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "no config.json; it is empty"),
        ({"notes.txt": b""}, "no config.json; it holds notes.txt"),
        (
            {"adapter_config.json": b'{"base_model_name_or_path": "a/b"}'},
            "is a PEFT adapter, not a whole model",
        ),
        (NEEDED | {"model.safetensors.index.json": None}, "neither model.safetensors nor"),
        ({"mmproj-F16.gguf": b"GGUF"}, "There is no GGUF model in"),
        (NEEDED | {"two.safetensors": None}, "names two.safetensors, which it does not have"),
        (NEEDED | {"model.safetensors.index.json": b"{"}, "index.json is not valid JSON: Expecting"),
        (NEEDED | {"model.safetensors.index.json": b"{}"}, "no weight_map"),
    ],
)
def test_an_incomplete_folder_is_refused_with_what_it_lacks(tmp_path, files, words):
    with pytest.raises(Failure, match=words):
        find(str(save(tmp_path / "model", files)))


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(Failure, match=r"Cannot open the folder .*absent: no such file"):
        find(str(tmp_path / "absent"))
    with pytest.raises(Failure, match=r"Cannot open the folder .*: not a directory"):
        find(__file__)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), shard_size="250KB")


@pytest.fixture
def hub(tmp_path, tiny):
    with serving(tmp_path, tiny) as hub:
        yield hub


def test_only_the_needed_files_are_downloaded_and_then_no_hub_is_needed(hub, tmp_path):
    cache = {"hub_cache": str(tmp_path / "elsewhere")}
    *events, prepared = hub.prepare(cache)
    folder = Path(prepared["folder"])
    assert folder.is_relative_to(tmp_path / "elsewhere") and (prepared["id"], prepared["sha"]) == (MODEL, hub.sha)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.needed
    size = len(hub.files[LAST])
    assert {"event": "progress", "task": f"Downloading {LAST}", "done": size, "total": size} in events

    hub.requests.clear()
    assert hub.prepare(cache, HF_HUB_OFFLINE="1")[-1] == prepared
    assert hub.prepare(cache | {"revision": hub.sha})[-1] == prepared
    assert hub.requests == []

    hub.refusals["/"] = (503, "")
    *events, last = hub.prepare(cache)
    [warning] = [event["message"] for event in events if event.get("level") == "warning"]
    assert last == prepared and f"cached commit {hub.sha}" in warning and "503" in warning


def test_a_new_commit_replaces_the_old_only_once_it_is_complete(hub):
    old = hub.run("download-weights", MODEL).stdout.strip()
    assert Path(old).name == hub.sha

    hub.sha, hub.files[LAST] = "b" * 40, hub.files[LAST][:-3] + b"new"
    hub.refusals[LAST] = (403, "")
    assert f"cached commit {Path(old).name}" in hub.prepare()[-1]["remedy"]
    assert hub.prepare(HF_HUB_OFFLINE="1")[-1]["folder"] == old

    hub.refusals.clear()
    assert hub.prepare()[-1]["sha"] == hub.sha
    assert Path(hub.prepare(HF_HUB_OFFLINE="1")[-1]["folder"], LAST).read_bytes().endswith(b"new")


@pytest.mark.parametrize(
    ("route", "status", "code", "words"),
    [
        ("/api/", 401, "RepoNotFound", "needs a valid token"),
        ("/resolve/", 403, "GatedRepo", "access has not been granted"),
        ("/api/", 404, "RepoNotFound", "it is not a folder, and the Hub has no such model"),
        ("/api/", 429, "", "too many requests"),
        ("/api/", 502, "", "status 502"),
        ("/api/", 404, "RevisionNotFound", "no branch, tag or commit main"),
    ],
)
def test_each_refusal_by_the_hub_gets_its_own_short_message(hub, route, status, code, words):
    hub.refusals[route] = (status, code)
    result = hub.run("download-weights", MODEL)
    assert result.returncode == 1 and words in result.stderr
    assert len(result.stderr.splitlines()) == 3 and TOKEN not in result.stderr


def test_offline_with_an_empty_cache_says_how_to_fill_it(hub):
    [failure] = hub.prepare(HF_HUB_OFFLINE="1")
    assert "HF_HUB_OFFLINE" in failure["why"] and f"download-weights {MODEL}" in failure["remedy"]
    assert hub.requests == []


def weights_downloaded(hub):
    return [name for name in hub.downloaded if name.endswith((".safetensors", ".bin"))]


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_tensors_are_checked_before_the_download_where_the_hub_serves_ranges(hub, serves_ranges):
    hub.serves_ranges = serves_ranges
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"num_hidden_layers": 3}).encode()
    [fault] = hub.prepare()[-1]["faults"]
    assert "`num_hidden_layers` = 3" in fault["why"]
    assert len(weights_downloaded(hub)) == (0 if serves_ranges else 2)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-1], "is damaged: it has"),
        (lambda content: content[:5], "is damaged: it does not start with"),
        (lambda content: b"<html>" * 100, "is damaged: it does not start with"),
        (lambda content: (2).to_bytes(8, "little") + b"[]", "is damaged: it does not start with"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
    ],
    ids=["cut short", "no header", "a web page", "a list", "a pointer"],
)
def test_a_damaged_file_on_the_hub_is_named_before_the_download(hub, damage, words):
    hub.files[LAST] = damage(hub.files[LAST])
    [fault] = hub.prepare()[-1]["faults"]
    assert f"{LAST} {words}" in f"{fault['what']}: {fault['why']}" and not weights_downloaded(hub)


def test_a_bin_checkpoint_is_checked_on_the_hub_and_downloaded_when_there_is_no_other(hub, tiny):
    saved = io.BytesIO()
    torch.save(load_reference(tiny).state_dict(), saved)
    hub.files = {name: hub.files[name] for name in ("config.json", "tokenizer.json")}
    hub.files["pytorch_model.bin"] = saved.getvalue()
    hub.sizes["pytorch_model.bin"] = None  # As a mirror lists it.
    facts = hub.prepare({"run_directory": None})[-1]["facts"]
    assert (facts["tensors_checked"], facts["download_bytes"], weights_downloaded(hub)) == (True, saved.tell(), [])
    assert hub.prepare()[-1]["event"] == "prepared" and weights_downloaded(hub) == ["pytorch_model.bin"]


def test_a_download_that_breaks_off_ends_whole(hub):
    hub.breaks_off = LAST
    assert Path(hub.prepare()[-1]["folder"], LAST).read_bytes() == hub.files[LAST]
    assert hub.breaks_off is None


def test_a_tokenizer_is_fetched_without_its_models_weights(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    for offline in "01":
        options = {"model": str(folder), "run_directory": str(tmp_path), "tokenizer_id": MODEL}
        prepared = hub.prepare(options, HF_HUB_OFFLINE=offline)[-1]
        assert Path(prepared["tokenizer"]).parent.name == hub.sha and weights_downloaded(hub) == []


def test_a_filled_cache_is_not_written_to(hub, tmp_path):
    def stamps():
        return {path: path.lstat().st_mtime_ns for path in (tmp_path / "hub").rglob("*")}

    hub.prepare()
    before = stamps()
    assert hub.prepare()[-1]["event"] == "prepared"
    assert before and stamps() == before


def test_weights_that_do_not_fit_on_the_disk_are_not_begun(hub):
    # The header has to account for the size, or the file would be damaged too.
    content, huge = hub.files[LAST], 1 << 60
    start = 8 + int.from_bytes(content[:8], "little")
    offsets = [len(content) - start, len(content) - start + huge]
    extra = {"mtp.weight": {"dtype": "U8", "shape": [huge], "data_offsets": offsets}}
    header = json.dumps(json.loads(content[8:start]) | extra).encode()
    hub.files[LAST] = len(header).to_bytes(8, "little") + header + content[start:]
    hub.sizes[LAST] = len(hub.files[LAST]) + huge
    [fault] = hub.prepare()[-1]["faults"]
    assert fault["what"] == "The weights do not fit on the disk" and weights_downloaded(hub) == []


def test_both_of_tgis_cache_layouts_are_searched(hub):
    old = hub.run("download-weights", MODEL, HUGGINGFACE_HUB_CACHE=str(hub.home)).stdout
    hub.downloaded.clear()
    assert Path(old).parents[2] == hub.home
    assert hub.run("download-weights", MODEL).stdout == old and hub.downloaded == []
    (hub.home / "hub").mkdir(exist_ok=True)
    shutil.move(Path(old).parents[1], hub.home / "hub")
    new = hub.run("download-weights", MODEL, HUGGINGFACE_HUB_CACHE=str(hub.home), HF_HUB_OFFLINE="1").stdout
    assert Path(new).parents[2] == hub.home / "hub"


@pytest.mark.parametrize(
    ("variables", "token"),
    [({}, TOKEN), ({"HF_API_TOKEN": "hf_b"}, "hf_b"), ({"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "hf_c"}, "hf_c")],
)
def test_each_of_tgis_variables_gives_the_token(hub, variables, token):
    assert hub.run("download-weights", MODEL, **variables).returncode == 0
    assert hub.authorizations == {f"Bearer {token}"} and all(MODEL in path for path in hub.requests)


def test_weights_from_elsewhere_are_not_downloaded_and_then_no_hub_is_needed(hub, tiny):
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert hub.prepare({"weights_folder": str(tiny)}, **variables)[-1]["sha"] == hub.sha
    assert hub.downloaded and not any(name.endswith(".safetensors") for name in hub.downloaded)


def test_the_template_for_tools_is_downloaded_and_stays_beside_a_rewritten_tokenizer(hub, tmp_path):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files |= {name: b"tools", "chat_template.jinja": b"plain\r\n"}
    prepared = hub.prepare({"run_directory": str(tmp_path)})[-1]
    assert (prepared["sha"], prepared["tokenizer"]) == (hub.sha, str(tmp_path / "tokenizer/tokenizer.json"))
    assert (tmp_path / "tokenizer" / name).read_bytes() == b"tools"


def test_one_error_of_the_hubs_own_does_not_end_a_first_start(hub):
    pending = ["/api/", LAST]

    def fail_once(request):
        is_due = pending and pending[0] in request.path and request.command == "GET"
        hub.refusals = {pending.pop(0): (503, "")} if is_due else {}

    hub.before_reply = fail_once
    assert hub.run("download-weights", MODEL).returncode == 0 and not pending


def test_a_commit_during_the_download_leaves_the_branch_at_the_one_that_is_whole(hub):
    def commit(request):
        if (request.command, request.path.rpartition("/")[2]) == ("GET", LAST):
            hub.sha = "b" * 40

    hub.before_reply = commit
    folder = hub.run("download-weights", MODEL).stdout
    assert Path(folder).parent.name == "snapshots" and hub.sha not in folder
    assert hub.run("download-weights", MODEL, HF_HUB_OFFLINE="1").stdout == folder


def test_what_a_killed_download_left_is_removed_once_it_is_old(hub):
    held, release = threading.Event(), threading.Event()

    def hold(request):
        if request.command == "GET" and request.path.endswith(LAST) and not held.is_set():
            held.set()
            release.wait(120)

    hub.before_reply = hold
    with subprocess.Popen(**hub.command("download-weights", MODEL)) as killed:
        has_begun = held.wait(120)
        killed.kill()
    release.set()
    assert has_begun
    [part] = hub.home.rglob("*.incomplete")
    assert hub.run("download-weights", MODEL).returncode == 0 and part.exists()
    os.utime(part, (time.time() - 3600,) * 2)
    assert hub.run("download-weights", MODEL).returncode == 0 and not part.exists()
