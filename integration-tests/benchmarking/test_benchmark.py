"""The benchmark's parts, at small size. Nothing here is judged by its speed."""

import asyncio
from dataclasses import replace
from difflib import SequenceMatcher

import pytest
from harness import SMOL
from tokenizers import Tokenizer

from benchmarks import limit, peers, report, workloads
from text_gen.bench.client import BenchmarkError, Endpoint, complete


def common_tokens(one, other):
    return next(index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)


@pytest.fixture(scope="module")
def prompts(smol_folder):
    return workloads.Prompts(smol_folder / "tokenizer.json")


@pytest.mark.parametrize(
    ("name", "lengths", "shared", "counted"),
    [
        ("single", [32], 0, 128),
        ("batch", [64] * 16, 0, 1024),
        ("prefill", [1024], 0, 1024),
        ("chat", [544] * 8, 512, 256),
        ("mixed", [32] * 4 + [1500], 0, 385),
        ("long", [8000], 0, 128),
    ],
)
def test_prompts_have_exact_lengths_and_prefixes(prompts, smol_folder, name, lengths, shared, counted):
    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    runs = [prompts.make_run(workloads.WORKLOADS[name]) for _ in range(2)]
    ids, again = ([tokenizer.encode(each.prompt).ids for each in [*t.requests, t.late] if each] for t in runs)
    assert [len(each) for each in ids] == lengths and runs[0].workload.counted_tokens == counted
    assert common_tokens(ids[0], again[0]) < 4
    for other in ids[1:]:
        assert shared <= common_tokens(ids[0], other) < shared + 4


def test_a_workload_runs_and_a_wrong_token_count_is_caught(server, prompts):
    endpoint = Endpoint(f"http://127.0.0.1:{server.client.base_url.port}", SMOL)
    run = prompts.make_run(workloads.Workload(streams=2, tokens_in=8, tokens_out=12, late_tokens_in=20))
    result = asyncio.run(workloads.measure(endpoint, run))
    assert 0 < result.worst_gap < run.workload.counted_tokens / result.rate
    assert len(asyncio.run(complete(endpoint, run.requests[0])).arrivals) == 12
    with pytest.raises(BenchmarkError, match=r"9 tokens in and 12 out, but got \(8, 12\)"):
        asyncio.run(workloads.measure(endpoint, replace(run, workload=replace(run.workload, tokens_in=9))))


def test_the_model_really_edits_the_code_of_the_copy_workload(server, prompts):
    run = prompts.make_run(workloads.WORKLOADS["copy"])
    prompt, count = run.requests[0].prompt, run.workload.tokens_out
    reply = server.generate(prompt, max_new_tokens=count, decoder_input_details=True)
    assert len(reply["details"]["prefill"]) == run.workload.tokens_in and reply["details"]["generated_tokens"] == count
    text = reply["generated_text"]
    old = prompt[prompt.index("\n    with open") : prompt.index("# New version")]
    assert "return sales" in text and SequenceMatcher(None, old[: len(text)], text, autojunk=False).ratio() > 0.85


def test_ratios_are_of_medians_and_to_the_best_peer_in_each_column():
    figures = report.Figures()
    for name, rates, seconds in [(report.OURS, [10, 90, 60], 1), ("A", [40], 8), ("B", [20], 4)]:
        for rate in rates:
            figures.add(name, "single", rate)
        figures.add(name, report.START, seconds)
    figures.add(report.TWO_SHARDS, "single", 45)
    figures.add(report.LIMIT, "single", 80)
    figures.add(report.NO_SPECULATION, "single", 50)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in figures.table().splitlines()]
    assert rows[2] == ["text-gen", "60.0", "1.00 s"]
    assert rows[-4:] == [
        ["text-gen / best peer", "1.50", "0.25"],
        ["text-gen / limit", "75%", ""],
        ["2 shards / 1 shard", "0.75", ""],
        ["with / without speculation", "1.20", ""],
    ]


@pytest.mark.parametrize(("name", "by_hand"), [("single", 108), ("batch", 370), ("prefill", 727)])
def test_the_limit_follows_from_the_model_and_the_machine(smol_folder, name, by_hand):
    """SmolLM2 has 269 MB of weights, and takes 212 MFLOP a token in its layers and 57 in its head."""
    rate = limit.highest_rate(workloads.WORKLOADS[name], limit.Costs.of(smol_folder), limit.Machine(30e9, 180e9))
    assert rate == pytest.approx(by_hand, rel=0.02)


@pytest.mark.parametrize(("quantize", "single", "prefill"), [(None, 108, 2 * 727), ("int4", 365, 4 * 727)])
def test_the_limit_takes_the_fastest_instructions_that_the_format_may_use(smol_folder, quantize, single, prefill):
    costs, machine = limit.Costs.of(smol_folder, quantize), limit.Machine(30e9, 180e9, 360e9, 720e9)
    rates = [limit.highest_rate(workloads.WORKLOADS[name], costs, machine) for name in ("single", "prefill")]
    assert rates == pytest.approx([single, prefill], rel=0.05)


def test_a_peers_cache_is_smaller_for_a_model_whose_keys_are_wide(smol_folder):
    small = limit.Costs.of(smol_folder)
    # SmolLM2-1.7B has 24 layers with 2048 values in a key.
    assert [peers.cache_tokens(costs) for costs in (small, replace(small, key_width=24 * 2048))] == [32768, 8192]
