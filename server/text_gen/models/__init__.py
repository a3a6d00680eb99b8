"""The native model families, by `model_type`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.wrappers import text_config
from text_gen.layers.decoder import Decoder
from text_gen.layers.quantization import with_weights
from text_gen.layers.split import Rank
from text_gen.layers.weights import Weight
from text_gen.models import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    granite_moe,
    lfm2,
    llama,
    megatron,
    minimax,
    mistral,
    nemotron_h,
    olmo,
    opt,
    phi,
    qwen,
    qwen3_5,
    qwen_vl,
    shared_keys,
    smollm,
)
from text_gen.models.mtp import describe_head

# A wrapper goes by the type of its text model.
FAMILIES: dict[str, type[llama.Llama] | Callable[[Config, Rank], Decoder]] = {
    "bloom": megatron.bloom,
    "deepseek_v3": deepseek.DeepseekV3,
    "falcon": megatron.falcon,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma4.Gemma4,
    "glm4_moe": glm.Glm4Moe,
    "glm4_moe_lite": deepseek.Glm4MoeLite,
    "gpt2": gpt2.describe,
    "gpt_neox": megatron.gpt_neox,
    "gpt_oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoe": granite_moe.GraniteMoe,
    "granitemoehybrid": granite_hybrid.GraniteHybrid,
    "lfm2": lfm2.Lfm2,
    "llama": llama.Llama,
    "minimax_m2": minimax.MiniMaxM2,
    "ministral": mistral.Mistral,
    "ministral3": mistral.Ministral3,
    "mistral": mistral.Mistral,
    "mixtral": mistral.Mixtral,
    "nemotron_h": nemotron_h.NemotronH,
    "olmo2": olmo.Olmo2,
    "olmo3": olmo.Olmo3,
    "opt": opt.describe,
    "phi": phi.Phi,
    "phi3": phi.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen2_5_vl_text": qwen_vl.Qwen2Vl,
    "qwen2_vl_text": qwen_vl.Qwen2Vl,
    "qwen3": qwen.Qwen3,
    "qwen3_5_moe_text": qwen3_5.Qwen35Moe,
    "qwen3_5_text": qwen3_5.Qwen35,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen3_5.Qwen3Next,
    "qwen3_vl_moe_text": qwen_vl.Qwen3VlMoe,
    "qwen3_vl_text": qwen_vl.Qwen3Vl,
    "smollm3": smollm.SmolLm3,
}


def describe(
    config: Config,
    rank: Rank,
    weights: Mapping[str, Weight] | None = None,
    *,
    trust_remote_code: bool = False,
    mtp: bool = False,
) -> Decoder:
    """One rank's part of the model, with nothing loaded. Raises `NotNative` rather than approximate a variant.

    `weights` are those of `formats.choose_weights`. Without them, every layer is dense. `mtp` adds the head for
    multi-token prediction, in a family that has one.
    """
    if trust_remote_code and shared_keys.own_classes(config):
        raise NotNative("`auto_map` names the model's own code, and --trust-remote-code was given")
    shared_keys.refuse_unservable(config)
    config = text_config(config)
    if (family := FAMILIES.get(shared_keys.standard_type(config.text("model_type")))) is None:
        raise config.not_native("model_type")
    traits = cast(type[llama.Llama], family) if isinstance(family, type) else llama.Llama
    build = traits.describe if isinstance(family, type) else family
    shared_keys.require_native(config, traits.layer_kinds, traits.own_keys, has_window=traits.has_window)
    if weights:
        rank = replace(rank, granularities={name: weight.granularity for name, weight in weights.items()})
    model = build(config, rank)
    if mtp:
        model = replace(model, mtp=describe_head(traits(config, rank)))
    return with_weights(model, weights) if weights else model
