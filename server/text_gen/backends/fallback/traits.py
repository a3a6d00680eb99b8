"""What a transformers model's class and config say about how it can be served."""

from typing import Any

import torch
from torch.nn import functional

from text_gen.backends.base import ModelInfo
from text_gen.layers.cache import KvSpec

_DEFAULT_CONTEXT = 2048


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
    for module in model.modules():
        if getattr(module, "sinks", None) is not None:
            return "its attention has sinks"
        kinds = getattr(module, "rope_type", "")
        if {"dynamic", "longrope"} & set(kinds.values() if isinstance(kinds, dict) else [kinds]):
            return "its position embeddings depend on the length of the sequence"
    return None


def context_length(model: Any) -> tuple[int, bool]:
    """And whether that is only a default."""
    config = text_config(model)
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        if isinstance(length := getattr(config, name, None), int) and length > 0:
            rope = getattr(config, "rope_parameters", None) or {}
            stretch = rope.get("factor", 1) if rope.get("rope_type") in ("linear", "dynamic") else 1
            return int(length * stretch), False
    return _DEFAULT_CONTEXT, True


def kv_specs(model: Any, *, paged: bool) -> list[KvSpec]:
    """By the config. For a model on its own cache this is an estimate, which takes every layer to be full attention."""
    config = text_config(model)

    def count(name: str, default: int) -> int:
        return value if isinstance(value := getattr(config, name, None), int) and value > 0 else default

    width, num_heads = count("hidden_size", 1024), count("num_attention_heads", 0)
    shape = (
        (count("num_key_value_heads", num_heads), count("head_dim", width // num_heads)) if num_heads else (1, width)
    )
    window = count("sliding_window", 0) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count("num_hidden_layers", 1)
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
