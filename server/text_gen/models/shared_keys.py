"""Config keys that transformers acts on for every model, outside the code of its family."""

from collections.abc import Collection

from text_gen.checkpoint.config import Config

# The entries of `auto_map` that transformers follows when it loads a model to generate text.
_OWN_CLASSES = ("AutoConfig", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
# Types that transformers does not know, for models that are the same as one that it does.
_SAME_MODELS = {"kimi_k2": "deepseek_v3"}


def standard_type(model_type: str) -> str:
    return _SAME_MODELS.get(model_type, model_type)


def own_classes(config: Config) -> list[str]:
    """The classes in the model's own code that replace those of transformers, if that code is trusted."""
    classes = config.within("auto_map")
    return [classes.text(name) for name in _OWN_CLASSES if classes.has(name)]


def refuse_unservable(config: Config) -> None:
    """What neither a native family nor transformers' classes can serve."""
    for part in (config, config.within("text_config")):
        # transformers takes null for false.
        if not part.flag("is_causal", True):
            raise part.invalid("is_causal", "true, in a model that generates text")
    if config.has("configuration_files"):
        raise config.invalid("configuration_files", "left out. Copy the file that you want over config.json")


def require_native(
    config: Config, layer_kinds: Collection[str], own_keys: Collection[str], *, has_window: bool
) -> None:
    """The arguments say what the family computes; `Llama` explains them."""
    for name in ("per_layer_config", "is_encoder_decoder", "attention_chunk_size", "kv_sharing_modes"):
        if config.has(name) and config.fields[name] and name not in own_keys:
            raise config.not_native(name)
    kinds = config.fields["layer_types"] if config.has("layer_types") else ["sliding_attention"]
    if not isinstance(kinds, list):
        raise config.invalid("layer_types", "a list")
    if config.has("layer_types") and any(kind not in layer_kinds for kind in kinds):
        raise config.not_native("layer_types")
    may_slide = "sliding_attention" in kinds and config.has("sliding_window")
    if may_slide and not has_window and config.count("sliding_window", least=0) < _longest(config):
        raise config.not_native("sliding_window")


def _longest(config: Config) -> float:
    """A window as long as the context hides nothing, unless the context is stretched."""
    stretched = any(config.within(name).has("factor") for name in ("rope_scaling", "rope_parameters"))
    if stretched or not config.has("max_position_embeddings"):
        return float("inf")
    return config.count("max_position_embeddings")
