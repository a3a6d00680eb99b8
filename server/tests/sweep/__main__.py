"""Judges each model in a fork of its own, so that imports are paid for once and a crash ends only that model."""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

# transformers imports the first ones only when a model needs them, which would be again in every fork.
import torch._dynamo
import transformers
import transformers.models.llama.modeling_llama
import transformers.tokenization_utils_tokenizers
from transformers.models.auto import modeling_auto

import text_gen.backends.fallback.loading
import text_gen.backends.fallback.survey  # noqa: F401
from sweep.judging import Case, Result, judge
from sweep.shrinking import shrink
from text_gen import host

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
FAULTS = ("wrong", "crashed", "misplanned")
LEAST_SERVED = 0.95
MUST_SERVE = ("llama4", "glm_moe_dsa", "qwen4")
SECONDS = 90


def defaults_of(model_type):
    try:
        return json.loads(json.dumps(transformers.AutoConfig.for_model(model_type).to_dict()))
    except Exception:
        # transformers does not know the type, or has no valid defaults for it.
        return {}


def case_of(name, path):
    if path is None:
        fields = defaults_of(name) | {"model_type": name}
        is_encoder_too = name in KINDS["causal"] and "is_decoder" in fields
        return Case("type", name, shrink(fields | {"is_decoder": True} if is_encoder_too else fields))
    fields = json.loads(path.read_text())
    # The sizes that a published config leaves out of its towers would be those of a full model.
    for key, value in defaults_of(fields.get("model_type")).items() if "text_config" in fields else ():
        if key.endswith("_size"):
            fields.setdefault(key, value)
        elif key.endswith("_config") and key != "text_config" and isinstance(value, dict):
            fields[key] = value | (fields.get(key) or {})
    return Case("config", name, shrink(fields))


def judge_in_fork(name, path):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="text-gen-sweep-") as folder, receiver:
        child = context.Process(target=lambda: sender.send(judge(case_of(name, path), Path(folder))))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(SECONDS) else Result("crashed", f"no answer in {SECONDS} s")
        except EOFError:
            return Result("crashed", "its process died")
        finally:
            child.kill()
            child.join()


def report(results, kinds):
    """Prints the counts, and returns what keeps the sweep from passing."""
    print(f"\ntransformers {transformers.__version__}")
    for kind, names in kinds.items():
        own = [results[name] for name in names if name in results]
        counts = Counter(detail.partition(",")[0] if verdict == "served" else verdict for verdict, detail in own)
        served = sum(verdict == "served" for verdict, _ in own)
        print(
            f"{kind}: {served} of {len(names)} served; {', '.join(f'{n} {what}' for what, n in counts.most_common())}"
        )
    faults = [f"{name}: {result.verdict}" for name, result in results.items() if result.verdict in FAULTS]
    unserved = [name for name in KINDS["causal"] if name in results and results[name].verdict != "served"]
    faults += [f"{name}: not served" for name in MUST_SERVE if name in unserved]
    if len(unserved) > (1 - LEAST_SERVED) * len(KINDS["causal"]):
        faults.append(f"fewer than {LEAST_SERVED:.0%} of the causal types are served")
    return faults


def main():
    parser = argparse.ArgumentParser(prog="make test-models ARGS=", description=__doc__)
    parser.add_argument("--configs", type=Path, help="a folder of config.json files, under any names, to sweep too")
    parser.add_argument("--only", default=".*", help="a pattern for the whole names of the models to run")
    parser.add_argument("--results", type=Path, required=True, help="the file that keeps the results")
    parser.add_argument("--resume", action="store_true", help="run only what the last results do not have as served")
    options = parser.parse_args()
    paths = {path.stem: path for path in sorted(options.configs.glob("*.json"))} if options.configs else {}
    kinds = KINDS | ({"configs": paths} if paths else {})
    kept = json.loads(options.results.read_text()) if options.resume and options.results.exists() else {}
    results, alike = {name: Result(*result) for name, result in kept.items()}, {}

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # Tiny models gain nothing from threads, and torch's spin for seconds on a busy machine.
    host.available_cpus, os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = lambda: 1, "1"
    torch.set_num_threads(1)
    gc.freeze()
    for name in dict.fromkeys(name for names in kinds.values() for name in names):
        if not re.fullmatch(options.only, name) or (name in results and results[name].verdict == "served"):
            continue
        # The sizes of one model are often all that its published configs differ in.
        key = json.dumps(case_of(name, paths[name]).fields, sort_keys=True) if name in paths else name
        results[name] = alike[key] = alike.get(key) or judge_in_fork(name, paths.get(name))
        print(f"{name}: {results[name].verdict}: {results[name].detail}", flush=True)
        options.results.write_text(json.dumps(results, indent=1))
    gc.unfreeze()
    if faults := report(results, kinds):
        sys.exit("\n".join(["Failed:", *faults]))


main()
