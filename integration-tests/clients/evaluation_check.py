"""`make test-evaluation`: lm-eval and guidellm against the running server.

They need an environment of their own, so the file's name keeps it out of `make test`.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

TASKS = Path(__file__).with_name("evaluation")
TOOLS = TASKS / ".venv/bin"
SECONDS = 1800
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1"}
pytestmark = pytest.mark.timeout(2 * SECONDS)


def run(tool, *arguments, scratch):
    env = os.environ | QUIET | {"HF_DATASETS_CACHE": str(scratch / "datasets"), "OMP_NUM_THREADS": "1"}
    subprocess.run([TOOLS / tool, *map(str, arguments)], cwd=TASKS, env=env, check=True, timeout=SECONDS)


def evaluate(folder, backend, settings, *flags):
    """The scores of each task, and the model's answers to its questions."""
    tasks = ["--include_path", ".", "--tasks", "local_choices,local_generation", "--batch_size", 4]
    output = ["--log_samples", "--output_path", folder]
    run("lm-eval", "run", "--model", backend, "--model_args", settings, *tasks, *output, *flags, scratch=folder)
    [results] = folder.rglob("results_*.json")

    def answers(task):
        [samples] = folder.rglob(f"samples_{task}_*.jsonl")
        return [answer for line in samples.read_text().splitlines() for answer in json.loads(line)["filtered_resps"]]

    return json.loads(results.read_text())["results"], answers("local_choices"), answers("local_generation")


def test_lm_eval_scores_the_server_as_it_scores_transformers(server, smol_folder, tmp_path):
    settings = f"model={smol_folder},base_url={server.url}/v1/completions"
    scores, choices, texts = evaluate(tmp_path / "server", "local-completions", settings)
    expected = evaluate(tmp_path / "hf", "hf", f"pretrained={smol_folder},dtype=float32", "--device", "cpu")
    assert (scores, texts) == (expected[0], expected[2])
    assert 0 < scores["local_choices"]["acc,none"] < 1 and 0 < scores["local_generation"]["exact_match,none"] < 1

    (logprobs, is_greedy), (their_logprobs, their_greedy) = (zip(*one, strict=True) for one in [choices, expected[1]])
    difference = np.abs(np.array(logprobs, float) - np.array(their_logprobs, float)).max()
    print(f"The largest difference among {len(logprobs)} log-likelihoods is {difference:.4f}")
    assert is_greedy == their_greedy and difference < 0.05


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_completes_a_run(server, smol_folder, tmp_path, route):
    settings = {
        "backend": f"openai_http,target={server.url},request_format={route}",
        "tokenizer": f"huggingface_auto,model={smol_folder}",
        "profile": "concurrent,streams=4",
        "constraint": "max_requests,count=12",
        "data": "synthetic_text,prompt_tokens=64,output_tokens=16",
        "output": f"json,path={tmp_path / 'report.json'}",
    }
    flags = [f"--{name}=kind={value}" for name, value in settings.items()]
    run("guidellm", "run", *flags, "--disable-progress", scratch=tmp_path)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 12
