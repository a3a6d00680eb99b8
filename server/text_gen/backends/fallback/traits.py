"""What a transformers model's class and config say about how it can be served."""

import inspect
from typing import Any

import torch
from torch.nn import functional

from text_gen.backends.base import BatchLimits, ModelInfo
from text_gen.errors import Failure
from text_gen.layers.cache import AttentionSpec, KvSpec, LatentSpec

_DEFAULT_CONTEXT = 2048
# The types whose class looks like that of a text model, and why it cannot continue a text.
NOT_FROM_TEXT = {
    "diffusion_gemma": "it refines a block of tokens at a time, and not one token after another",
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "it only drafts tokens from the cache of Gemma 4"
    ),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "its tokens stand for sound"),
    "shieldgemma2": "it only classifies images",
    **dict.fromkeys(("idefics", "pix2struct", "pp_formulanet", "udop", "vision-encoder-decoder"), "it needs an image"),
}
# The types that need an image though their `forward` does not say so, and where each has its language model.
_INNER_MODELS = {"kosmos-2": "text_model", "kosmos-2.5": "text_model"}


def needs_more_than_text(model_type: str, reason: str) -> Failure:
    return Failure(f"`{model_type}` does not generate text from text", reason, "Choose a model that does")


def require_plain_text(limits: BatchLimits) -> None:
    """The check and the shard ask for neither. Were that to change, requests would get the bare model's answer."""
    if limits.adapter_slots or limits.image_row_width:
        feature = "LoRA adapters" if limits.adapter_slots else "images"
        why = "it runs through transformers, and only native families take them"
        raise Failure(f"This model cannot be served with {feature}", why, "Choose a native family from docs/models.md")


def text_part(model: Any) -> Any:
    """The model, or its language model if the whole cannot run without an image or a sound."""
    if name := _INNER_MODELS.get(model.config.model_type):
        return getattr(model, name)
    parameters = inspect.signature(model.forward).parameters.values()
    required = {one.name for one in parameters if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD}
    if not (needed := sorted(required - {"input_ids", "attention_mask"})) and model.can_generate():
        return model
    inner = getattr(model, "language_model", None)
    if inner is not None and inner.can_generate():
        return inner
    reason = f"its class needs `{needed[0]}`" if needed else "its class has no `generate`"
    raise needs_more_than_text(model.config.model_type, reason)


def text_config(model: Any) -> Any:
    return model.config if model.config.is_encoder_decoder else model.config.get_text_config()


def why_not_paged(model: Any) -> str | None:
    """What rules paged attention out before anything has run. A probe of the loaded model has the last word."""
    config = text_config(model)
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not getattr(model, "_supports_attention_backend", False):
        return "it does not declare that its attention can be replaced"
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return "it has layers that are not plain attention"
    if getattr(config, "attention_chunk_size", None):
        return "it attends within chunks"
    if any(getattr(module, "sinks", None) is not None for module in model.modules()):
        return "its attention has sinks"
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        return "its positions do not start at 0"
    if _rope_depends_on_length(model):
        return "its position embeddings depend on the length of the sequence"
    return None


def needs_whole_prompts(model: Any) -> bool:
    """Whether chunks would change the answer in a way that only a long prompt shows, and so no probe."""
    config = text_config(model)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    files = {inspect.getmodule(type(module)) for module in model.modules()}
    # Such a window hides nothing within a chunk, but its cache drops what lies behind it.
    has_window_mask = any(hasattr(file, "create_sliding_window_causal_mask") for file in files)
    only_cache_slides = "sliding_attention" in kinds and getattr(config, "sliding_window", None) and not has_window_mask
    # This kind keeps all of its first chunk, and a window of the rest.
    return bool(only_cache_slides) or "reference_sliding_attention" in kinds or _rope_depends_on_length(model)


def _rope_depends_on_length(model: Any) -> bool:
    kinds = (getattr(module, "rope_type", "") for module in model.modules())
    return any({"dynamic", "longrope"} & set(own.values() if isinstance(own, dict) else [own]) for own in kinds)


def context_length(model: Any) -> tuple[int, bool]:
    """And whether that is only a default."""
    config = text_config(model)
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        if isinstance(length := getattr(config, name, None), int) and length > 0:
            rope = getattr(config, "rope_parameters", None) or {}
            stretch = rope.get("factor", 1) if rope.get("rope_type") in ("linear", "dynamic") else 1
            return int(length * stretch), False
    return _DEFAULT_CONTEXT, True


def kv_specs(model: Any, *, paged: bool) -> list[AttentionSpec]:
    """By the config. For a model on its own cache this is an estimate, which takes every layer to be full attention."""
    config = text_config(model)
    layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

    def count(name: str, default: int) -> int:
        values = (getattr(layer, name, None) for layer in layers)
        return max((value for value in values if isinstance(value, int) and value > 0), default=default)

    width, num_heads = count("hidden_size", 1024), count("num_attention_heads", 0)
    shape = (
        (count("num_key_value_heads", num_heads), count("head_dim", width // num_heads)) if num_heads else (1, width)
    )
    window = count("sliding_window", 0) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count("num_hidden_layers", 1)
    if latent := count("kv_lora_rank", 0):
        return [LatentSpec(latent, count("qk_rope_head_dim", 0) + count("index_head_dim", 0)) for _ in kinds]
    return [KvSpec(*shape, window if paged and kind == "sliding_attention" else None) for kind in kinds]


def drop_sampling_defaults(model: Any) -> None:
    """Keeps of the model's generation settings only how its output starts."""
    kept = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "pad_token_id")
    params = {name: getattr(model.generation_config, name, None) for name in kept}
    model.generation_config = type(model.generation_config)(**params)


def fit_logits(logits: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """A few models have embeddings, such as those for images, that their head has no output for."""
    missing = vocab_size - logits.shape[1]
    return functional.pad(logits, (0, missing), value=torch.finfo(logits.dtype).min) if missing else logits


def agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """To a few roundings of the type that the model computes in."""
    logits, expected = logits.float().cpu(), expected.float().cpu()
    # Some models bar tokens with the lowest number there is, which would drown all the others.
    is_open = ~(expected < torch.finfo(dtype).min / 2)
    return bool((logits - expected)[is_open].norm() <= max(1e-4, 4 * torch.finfo(dtype).eps) * expected[is_open].norm())


def model_info(model: Any, *, paged: bool) -> ModelInfo:
    context, can_exceed_context = context_length(model)
    return ModelInfo(
        device=model.device.type,
        dtype=str(model.dtype).removeprefix("torch."),
        vocab_size=len(model.get_input_embeddings().weight),
        context_length=context,
        can_chunk=paged,
        can_share_blocks=paged,
        can_verify_drafts=paged,
        can_exceed_context=can_exceed_context,
        is_encoder_decoder=model.config.is_encoder_decoder,
    )
