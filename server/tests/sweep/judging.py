"""Writes one tiny checkpoint, serves it as a start would, and compares the answer with that of transformers."""

import copy
import json
import re
import traceback
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import transformers
from driving import complete, start_engine
from safetensors.torch import load_file, save_file
from serving import plan_of
from tokenizers import Tokenizer, models

from sweep.shrinking import FIRST_SPECIAL, VOCABULARY
from text_gen.backends.fallback.own_cache import OwnCacheBackend
from text_gen.backends.fallback.traits import drop_sampling_defaults
from text_gen.backends.torch.backend import TorchBackend
from text_gen.check.run import Refusal
from text_gen.checkpoint.config import Config
from text_gen.models.shared_keys import standard_type
from text_gen.options import ShardOptions
from text_gen.shard.backend import load_backend

TOLERANCE = 0.002
# No token comes twice, since the layers that choose among positions would break such ties by the length of the chunk.
PROMPT, CHUNK, NEW_TOKENS = np.random.default_rng(0).permutation(range(110, FIRST_SPECIAL))[:70].tolist(), 40, 3
_MOST_PARAMETERS = 20_000_000
_FOR_ITS_TYPE = r"does not generate text|The model type `.*` is unknown"
# These take no text without an image, so the reference is their language model.
_INNER_MODELS = {"(instruct)?blip.*": "language_model", "kosmos-2.*": "text_model"}
_ROUTES = {TorchBackend: "paged", OwnCacheBackend: "own cache"}


class Case(NamedTuple):
    # "type" for the defaults of a type, or "config" for a published file.
    kind: str
    name: str
    # Shrunk already.
    fields: dict


class Result(NamedTuple):
    # "served" and "refused" pass. "untested" means that transformers itself cannot build or run the tiny model.
    # "wrong", "crashed" and "misplanned" are faults of ours.
    verdict: str
    # The route, or the reason.
    detail: str


class _Ended(Exception):
    pass


@contextmanager
def _or_else(verdict, doing):
    try:
        yield
    except (Refusal, _Ended):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        frames = [
            f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in traceback.extract_tb(cause.__traceback__)
        ]
        text = f"{doing}: {type(error).__name__}: {' '.join(str(error).split())[:300]} ({' '.join(frames[-3:])})"
        raise _Ended(Result(verdict, text)) from error


def judge(case, folder):
    try:
        return _judge(case, folder)
    except _Ended as ended:
        return ended.args[0]


def _judge(case, folder):
    try:
        with _or_else("untested", "building"):
            load_reference = _save(case, folder)
    except _Ended as ended:
        # A type that is refused for what it is needs no weights.
        _write_files(case, folder)
        save_file({"placeholder": torch.zeros(1)}, folder / "model.safetensors")
        refusal = _plan(case, folder)
        if (
            isinstance(refusal, Result)
            and refusal.verdict == "refused"
            and not re.search(_FOR_ITS_TYPE, refusal.detail)
        ):
            return ended.args[0]
        return refusal if isinstance(refusal, Result) else Result("crashed", "the check passed with no weights")
    if isinstance(plan := _plan(case, folder), Result):
        return plan
    with _or_else("crashed", "serving"):
        # The default of the native families may round, and that of transformers' route may not.
        dtype = "float32" if plan.backend == "native" else None
        options = ShardOptions(folder=folder, rendezvous_file=folder / "rendezvous", dtype=dtype)
        backend = load_backend(Config.read(folder), options, lambda *_: None)
        chunk = CHUNK if backend.info.can_chunk else len(PROMPT)
        tokens, logprobs = complete(start_engine(backend), PROMPT, NEW_TOKENS, chunk)
    with _or_else("untested", "the reference"):
        expected = _reference_logprobs(load_reference(), tokens)
    route = _ROUTES.get(type(backend), "native")
    if not (error := np.abs(logprobs[-len(expected) :] - expected).max()) <= TOLERANCE:
        first = len(logprobs) - len(expected) + np.argmin(np.abs(logprobs[-len(expected) :] - expected) <= TOLERANCE)
        return Result("wrong", f"{route}: logprobs differ by {error:.2g}, from position {first} on")
    if route not in plan.backend:
        return Result("misplanned", f"the route is {route}, but the plan says {plan.backend}")
    return Result("served", route + ", whole prompts" * (not backend.info.can_chunk))


def _plan(case, folder):
    try:
        with _or_else("crashed", "the check"):
            return plan_of(folder)
    except Refusal as refusal:
        return Result("refused", " ".join(str(refusal.faults[0]).split())[:400])


def _save(case, folder):
    """In bfloat16, as models are published. Returns what loads the reference."""
    try:
        is_known = standard_type(case.fields["model_type"]) in transformers.CONFIG_MAPPING
        if is_known or "text_config" not in case.fields:
            return _save_model(case, copy.deepcopy(case.fields), folder)
    except ImportError:
        # Its tower needs a library that is not installed.
        pass
    return _save_model(case, copy.deepcopy(case.fields["text_config"]), folder, prefix="language_model.")


def _save_model(case, fields, folder, prefix=""):
    """With a `prefix`, it saves a wrapper's text model alone."""
    config = transformers.AutoConfig.for_model(standard_type(fields.pop("model_type")), **fields)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # A wrapper is saved whole, as it is published, even if its causal class is only the text model.
    is_whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or not is_causal
    auto_class = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config))
    if sum(map(torch.numel, model.state_dict().values())) > _MOST_PARAMETERS:
        name, largest = max(model.state_dict().items(), key=lambda item: item[1].numel())
        raise ValueError(f"it is still large: `{name}` is {list(largest.shape)}")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() < 2:
                parameter.add_(torch.randn_like(parameter), alpha=0.2 * min(float(parameter.abs().max()) or 1, 1))
            elif parameter.requires_grad:
                parameter.normal_(std=0.1)
    model_class, saved, reference = type(model), model.config, folder / "text" if prefix else folder
    model.to(torch.bfloat16).save_pretrained(reference)
    if prefix:
        tensors = load_file(reference / "model.safetensors")
        save_file({prefix + name: one for name, one in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    _write_files(case, folder)
    return lambda: model_class.from_pretrained(
        reference, config=saved, dtype=torch.float32, attn_implementation="eager"
    )


def _write_files(case, folder):
    # A published config keeps its own spellings.
    if case.kind == "config" or not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps(case.fields))
    words = {f"w{index}": index for index in range(VOCABULARY)}
    Tokenizer(models.WordLevel(words, unk_token="w0")).save(str(folder / "tokenizer.json"))


@torch.no_grad()
def _reference_logprobs(model, tokens):
    """Of every token but the first. An encoder-decoder has them only for its output."""
    inner = next((name for types, name in _INNER_MODELS.items() if re.fullmatch(types, model.config.model_type)), None)
    model = getattr(model, inner) if inner else model
    drop_sampling_defaults(model)
    # transformers cannot make a cache for this one.
    model.generation_config.use_cache = model.config.model_type != "blt"
    prompt, rows = torch.tensor([PROMPT]), []

    def follow(_, logits):
        rows.append(logits)
        return torch.zeros_like(logits).index_fill(1, torch.tensor([tokens[len(PROMPT) + len(rows) - 1]]), 1)

    options = {"max_new_tokens": NEW_TOKENS, "logits_processor": transformers.LogitsProcessorList([follow])}
    # Janus's own drops the processor.
    generate = transformers.GenerationMixin.generate if model.config.model_type == "janus" else type(model).generate
    generate(model, input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
    if not model.config.is_encoder_decoder:
        rows.insert(0, model(input_ids=prompt, use_cache=False).logits[0, : len(PROMPT) - 1])
    logprobs = torch.cat(rows).log_softmax(-1)
    expected = logprobs[range(len(logprobs)), tokens[-len(logprobs) :]]
    assert expected.isfinite().all(), "its own logits are not finite"
    return expected.numpy()
