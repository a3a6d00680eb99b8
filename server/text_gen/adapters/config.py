"""`adapter_config.json`. Each field is computed, known to change nothing at inference, or refused by name."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from text_gen.checkpoint.config import Config
from text_gen.errors import Failure

MERGE = "Merge the adapter into its base model with peft's merge_and_unload, and serve the saved result"
SAVE_AGAIN = "Check that the config and the weights come from the same run, or save the adapter again"

_COMPUTED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "megatron_config", "megatron_core"),
    # The saved tensors show these. A and B have the same orientation whatever `fan_in_fan_out` says.
    *("bias", "fan_in_fan_out", "modules_to_tie", "target_modules_to_tie"),
    # These act only in training, or only together with a field that is refused.
    *("lora_dropout", "velora_config", "monteclora_config", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_REFUSED = {
    "alora_invocation_tokens": ("an aLoRA acts only from those tokens on", "Serve it with peft, or train a plain LoRA"),
    "arrow_config": ("Arrow routes each token among several adapters", "Serve those adapters under their own names"),
    "kasa_config": ("KaSA changes the base model's weights", MERGE),
    "layer_replication": ("it adds layers to the model", "Train on a saved model that has those layers"),
    "use_bdlora": ("BD-LoRA has block-diagonal factors", MERGE),
    "use_qalora": ("QA-LoRA pools a layer's inputs", "Serve it with peft, or train a plain LoRA"),
}
_PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


class LoraConfig:
    """Modules go by the names that the adapter's own tensors have."""

    def __init__(self, config: Config) -> None:
        _refuse_unsupported(config)
        self._config = config
        self.base_model = config.text("base_model_name_or_path", "")
        self.base_revision = config.text("revision", "") or None
        self.has_magnitudes, self.has_lora_bias = config.flag("use_dora", False), config.flag("lora_bias", False)
        self.ensures_tying = config.flag("ensure_weight_tying", False)
        self._is_stabilized = config.flag("use_rslora", False)
        self._rank, self._alpha = config.count("r", 8), config.number("lora_alpha", 8)
        ranks, alphas = config.within("rank_pattern"), config.within("alpha_pattern")
        self._ranks = [(self._ending("rank_pattern", key), ranks.count(key, least=0)) for key in ranks.fields]
        self._alphas = [(self._ending("alpha_pattern", key), alphas.number(key)) for key in alphas.fields]
        self._targets, self._excluded = self._selector("target_modules"), self._selector("exclude_modules")
        self._parameters = _any_suffix(self._names("target_parameters"))
        self._copied = [
            self._regex("modules_to_save", rf"(.*\.)?{name}(\..*)?|.*{re.escape(name)}")
            for name in self._names("modules_to_save")
        ]
        self._layers = config.ids("layers_to_transform")
        lists = self._names("layers_pattern") or [r"[^.]+\.[^.]+"]
        self._layer_lists = [self._regex("layers_pattern", rf"(?:.*?\.)??{name}\.(?P<index>\d+)\.") for name in lists]
        # Without a list, peft goes by a table of its own, or by the type of each module.
        self.names_targets = self._targets is not None and config.fields["target_modules"] != "all-linear"

    @property
    def path(self) -> Path:
        return self._config.path

    def rank(self, name: str) -> int:
        return next((rank for pattern, rank in self._ranks if pattern.fullmatch(name)), self._rank)

    def scale(self, name: str) -> float:
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.fullmatch(name)), self._alpha)
        return alpha / (math.sqrt(self.rank(name)) if self._is_stabilized else self.rank(name))

    def targets(self, module: str) -> bool:
        """Whether peft would give the module a LoRA. It has a meaning only if `names_targets`."""
        if not (self._targets and self._targets.fullmatch(module)) or self.copies(module):
            return False
        if self._excluded and self._excluded.fullmatch(module):
            return False
        if not self._layers or module in self._names("target_modules"):
            return True
        found = next(filter(None, (pattern.match(module) for pattern in self._layer_lists)), None)
        return found is not None and int(found["index"]) in self._layers

    def targets_parameter(self, parameter: str) -> bool:
        return bool(self._parameters.fullmatch(parameter))

    def copies(self, module: str) -> bool:
        """Whether peft trains a copy of the module, which is then tied to nothing."""
        return any(pattern.fullmatch(module) for pattern in self._copied)

    def trainable_tokens(self, module: str, *, is_embedding: bool) -> tuple[int, ...]:
        field = "trainable_token_indices"
        if not isinstance(self._config.fields.get(field), dict):
            return self._config.ids(field) if is_embedding else ()
        by_module = self._config.within(field)
        return next((by_module.ids(name) for name in by_module.fields if module.endswith(name)), ())

    def _names(self, field: str) -> list[str]:
        names = self._config.fields.get(field) or []
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self._config.invalid(field, "a list of names")
        return names

    def _selector(self, field: str) -> re.Pattern[str] | None:
        """A string is a regular expression for whole names, and a list has their last parts."""
        if isinstance(value := self._config.fields.get(field), str):
            return self._regex(field, value)
        return None if value is None else _any_suffix(self._names(field))

    def _ending(self, field: str, pattern: str) -> re.Pattern[str]:
        return self._regex(field, rf"(.*\.)?({pattern})")

    def _regex(self, field: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise self._config.invalid(field, f"made of valid regular expressions ({error.msg})") from None


def _any_suffix(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({'|'.join(map(re.escape, names)) or '(?!)'})")


def _refuse_unsupported(config: Config) -> None:
    def refusal(field: str, why: str, remedy: str) -> Failure:
        value = json.dumps(config.fields[field])[:80]
        return Failure(f"Cannot serve the adapter in {config.path.parent}", f"`{field}` is {value}, and {why}", remedy)

    if not config.has("peft_type") and "lora_parameters" in config.fields:
        raise refusal("lora_parameters", "that is MLX's format, not peft's", "Fuse it into its model with mlx_lm.fuse")
    if (kind := config.text("peft_type")) != "LORA":
        is_prompt = config.has("num_virtual_tokens") or kind == "ADAPTION_PROMPT"
        remedy = "Serve it with peft, or train a LoRA" if is_prompt else f"{MERGE}; or convert it with save_as_lora"
        raise refusal("peft_type", "only LoRA is computed", remedy)
    if config.fields.get("task_type") in _OTHER_TASKS:
        raise refusal("task_type", "such a model generates no text", "Give an adapter that was trained as CAUSAL_LM")
    for field, (why, remedy) in _REFUSED.items():
        if _is_set(config.fields.get(field)):
            raise refusal(field, f"text-gen does not compute that: {why}", remedy)
    start = config.fields.get("init_lora_weights")
    start = start.lower() if isinstance(start, str) else start
    if str(start).startswith(_CHANGING_THE_BASE):
        convert = "Save it with `path_initial_model_for_weight_conversion`, which makes it a plain LoRA"
        remedy = MERGE if start == "loftq" else convert
        remedy += ". If the model being served has that change already, set the field to true"
        raise refusal("init_lora_weights", "that start changes the base model's weights", remedy)
    unknown = [name for name in sorted(config.fields.keys() - _COMPUTED - _WITHOUT_EFFECT) if config.fields[name]]
    if unknown := unknown + ["init_lora_weights"] * (start not in _PLAIN_INITIALIZATIONS):
        remedy = f"Remove the field if it matters only in training. {MERGE} if it matters afterwards"
        raise refusal(unknown[0], "text-gen does not know what that does", remedy)


def _is_set(value: Any) -> bool:
    """An empty object counts, since it stands for a variant with its default settings."""
    return bool(value) or value == {}
