"""Finding a GGUF on a disk or on the Hub, and what is said of a file that is not whole."""

import random
import struct
from pathlib import Path

import gguf
import pytest
from gguf_files import checked, llama_tensors, refusal_of, write
from stand_in_hub import MODEL, serving

from text_gen.check.run import Refusal
from text_gen.checkpoint.find import locate
from text_gen.checkpoint.gguf.file_names import choose
from text_gen.cluster.fingerprint import fingerprints
from text_gen.errors import Failure

PUBLISHED = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "README.md",
    "UD-Q4_K_M/m-UD-Q4_K_M.gguf",
    "imatrix_unsloth.gguf",
    "m-IQ4_XS.gguf",
    "m-Q8_0.gguf",
    "m.q4_k_m.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q8_0.gguf",
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write(tmp_path_factory.mktemp("whole") / "m-Q4_K_M.gguf", llama_tensors("Q4_K"))


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    write(folder / "m-Q8_0.gguf", split_max_tensors=8)
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    ("names", "wanted", "chosen"),
    [
        (PUBLISHED, None, ["m.q4_k_m.gguf"]),
        (PUBLISHED, "Q4_K_M", ["m.q4_k_m.gguf"]),
        (PUBLISHED, "ud-q4_k_m", ["UD-Q4_K_M/m-UD-Q4_K_M.gguf"]),
        (PUBLISHED, "q8_0", ["m-Q8_0.gguf"]),
        (PUBLISHED, "bf16", PUBLISHED[:2]),
        (PUBLISHED, "m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        (["m_bf16.gguf", "m_q4_0-it.gguf"], "Q4_0", ["m_q4_0-it.gguf"]),
        (["m_f16.gguf", "m_q4_k_m.gguf"], None, ["m_q4_k_m.gguf"]),
        (PUBLISHED[4:7], None, ["m-Q8_0.gguf"]),
        (PUBLISHED[4:6], None, ["m-IQ4_XS.gguf"]),
    ],
)
def test_a_type_chooses_one_model(names, wanted, chosen):
    assert choose(MODEL, names, wanted) == chosen


@pytest.mark.parametrize("wanted", ["F16", "Q4_K", "Q4_XS", "("])
def test_a_type_that_is_not_there_lists_those_that_are(wanted):
    with pytest.raises(Failure, match=r"has no GGUF file of type .*: it has BF16, UD-Q4_K_M, IQ4_XS, Q8_0, q4_k_m\."):
        choose(MODEL, PUBLISHED, wanted)


def test_a_split_set_is_found_from_any_of_its_files_or_its_folder(split, tmp_path):
    for model in (*split, split[0].parent, f"{split[0].parent}:q8_0"):
        found, plan = checked(model, tmp_path)
        assert (found.weight_files(), plan.model) == ([path.name for path in split], str(model))


def test_a_file_may_have_any_name_and_a_folder_must_have_one_model(whole, split, tmp_path):
    (tmp_path / "sha256-abc").symlink_to(whole)
    assert checked(tmp_path / "sha256-abc", tmp_path)[1].quantize == "Q4_K"
    (folder := tmp_path / "several").mkdir()
    for path in (whole, *split):
        (folder / path.name).symlink_to(path)
    assert "holds several GGUF models: it has Q4_K_M, Q8_0" in refusal_of(folder, tmp_path)
    assert locate(f"{folder}:Q4_K_M").gguf_files == (whole.name,)


def test_parts_that_are_missing_or_misnamed_are_named(split, tmp_path):
    for path in split[::2]:
        (tmp_path / path.name).symlink_to(path)
    assert f"split into 3 files, and lacks {split[1].name}" in refusal_of(tmp_path / split[2].name, tmp_path)
    (tmp_path / split[1].name).symlink_to(split[2])
    assert "part 3 of 3 by its header, and 2 of 3 by its name" in refusal_of(tmp_path / split[0].name, tmp_path)
    (tmp_path / "renamed.gguf").symlink_to(split[0])
    assert "part 1 of 3 by its header" in refusal_of(tmp_path / "renamed.gguf", tmp_path)
    assert "No such file" in refusal_of(tmp_path / "absent.gguf", tmp_path)


def patched(at, code, value):
    return lambda data: data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


def after(marker, skipped, code, value):
    return lambda data: patched(data.index(marker) + len(marker) + skipped, code, value)(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "is damaged: it is empty"),
        (lambda data: b"<!DOCTYPE html>", "it starts with b'<!DOCTYPE html>'"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda data: b"tjgg" + data[4:], "GGML formats that came before"),
        (lambda data: data[:1000], "is cut short: it has 1000 bytes, but its header goes on"),
        (lambda data: data[:-100], "its tensors end at byte"),
        (patched(4, "<I", 1), "has version 1 of GGUF"),
        (patched(4, "<I", 4), "Upgrade text-gen"),
        (patched(8, "<Q", 2**60), f"claims {2**60} tensors"),
        (patched(16, "<Q", 2**40), f"claims {2**40} keys"),
        (patched(24, "<Q", 2**64 - 1), "claims to be longer than 128 MiB"),
        (after(b"ggml.tokens", 8, "<Q", 2**50), "items in an array"),
        (after(b"ggml.tokens", 16, "<Q", 2**64 - 1), "claims to be longer than 128 MiB"),
        (after(b"ggml.tokens", 0, "<I", 77), "of the unknown type 77"),
        (after(b"token_embd.weight", 4, "<Q", 100), "has the shape [211, 100], which Q4_K cannot have"),
        (after(b"token_embd.weight", 12, "<Q", 2**62), "has the name or the bytes of another"),
        (after(b"token_embd.weight", 20, "<I", 40), "has tensors of the type NVFP4"),
        (after(b"token_embd.weight", 20, "<I", 139), "the unknown type 139"),
    ],
)
def test_a_damaged_file_is_named(whole, tmp_path, damage, words):
    (path := tmp_path / "m.gguf").write_bytes(damage(whole.read_bytes()))
    message = refusal_of(path, tmp_path)
    assert words in message and str(path) in message


def test_a_big_endian_file_is_named(tmp_path):
    assert "is big-endian" in refusal_of(write(tmp_path / "m.gguf", {}, endianess=gguf.GGUFEndian.BIG), tmp_path)


def test_no_damage_to_the_header_gives_a_traceback(whole, tmp_path):
    data, rng, refused = whole.read_bytes(), random.Random(0), 0
    tokens, table = data.index(b"ggml.tokens"), data.index(b"ggml.merges")
    places = [*range(tokens + 40), *range(table, data.index(b"blk.1."))]
    (path := tmp_path / "m.gguf").write_bytes(data)
    for at in rng.sample(places, 150):
        with path.open("r+b") as file:
            file.write(data[:at] + bytes([rng.choice([0, 1, 9, 127, 255])]) + data[at + 1 : places[-1] + 1])
        try:
            checked(path, tmp_path)
        except (Failure, Refusal):
            refused += 1
    assert refused > 75


def test_hosts_agree_on_the_fingerprint_unless_a_byte_differs(whole, tmp_path):
    prints = []
    for host, last in (("one", b""), ("two", b""), ("three", b"!")):
        (tmp_path / host).mkdir()
        (path := tmp_path / host / whole.name).write_bytes(whole.read_bytes()[: -len(last) or None] + last)
        prints.append(fingerprints(checked(path, tmp_path / host)[0].folder))
    assert prints[0] == prints[1] and prints[0][whole.name] != prints[2][whole.name]


@pytest.fixture
def hub(tmp_path, whole, split):
    with serving(tmp_path, whole.parent) as hub:
        hub.files = hub.needed | {f"Q8_0/parts/{path.name}": path.read_bytes() for path in split}
        hub.files |= {"mmproj-Q8_0.gguf": b"x", "config.json": b"{}"}
        yield hub


def test_only_the_named_type_is_downloaded_and_then_no_hub_is_needed(hub, split):
    options, names = {"model": f"{MODEL}:q8_0"}, [f"Q8_0/parts/{path.name}" for path in split]
    [plan] = hub.prepare(options | {"run_directory": None})
    assert plan["facts"]["download_bytes"] == sum(path.stat().st_size for path in split)
    assert (plan["facts"]["quantize"], plan["facts"]["tensors_checked"], hub.downloaded) == ("Q8_0", True, [])
    prepared = hub.prepare(options)[-1]
    assert (prepared["id"], prepared["sha"], hub.downloaded) == (options["model"], hub.sha, names)

    hub.requests.clear()
    first = hub.run("download-weights", f"{MODEL}:Q8_0", HF_HUB_OFFLINE="1").stdout.strip()
    assert Path(first).read_bytes() == split[0].read_bytes()
    assert hub.prepare(options, HF_HUB_OFFLINE="1")[-1]["event"] == "prepared"
    [failure] = hub.prepare({"model": f"{MODEL}:Q4_K_M"}, HF_HUB_OFFLINE="1")
    assert "lacks m-Q4_K_M.gguf" in failure["why"] and f"download-weights {MODEL}:Q4_K_M" in failure["remedy"]
    assert hub.requests == []


@pytest.mark.thorough
def test_a_hub_that_gives_no_parts_of_files_is_downloaded_from_first(hub, whole):
    hub.serves_ranges = False
    [failure] = hub.prepare({"run_directory": None})
    assert "before it is downloaded" in failure["what"] and not hub.downloaded
    assert hub.prepare()[-1]["event"] == "prepared" and hub.downloaded == [whole.name]


@pytest.mark.thorough
def test_a_wrong_type_or_a_damaged_file_on_the_hub_is_named_before_the_download(hub, whole):
    assert hub.prepare({"model": f"{MODEL}:Q2_K"})[-1]["why"] == "it has Q8_0, Q4_K_M"
    hub.files[whole.name] = whole.read_bytes()[:-500]
    assert hub.prepare()[-1]["what"] == f"{MODEL}/{whole.name} is cut short" and not hub.downloaded
