"""Gives each of an adapter's tensors its place in the model, or says why it has none."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from text_gen.adapters.base_model import BaseModel, Target, is_in_vision_tower
from text_gen.adapters.config import MERGE, SAVE_AGAIN
from text_gen.adapters.keys import Module, Role, by_module
from text_gen.adapters.stored import Array, StoredAdapter
from text_gen.adapters.terms import Term
from text_gen.checkpoint.files import ADAPTER_CONFIG, some
from text_gen.errors import Failure
from text_gen.layers.experts import ExpertLayers
from text_gen.layers.lora import Adapter

_SERVE_ALONE = "Give it as --model-id with no other adapters, or merge it with peft's merge_and_unload"
_FACTORS: set[Role] = {"a", "b", "embedding_a", "embedding_b", "lora_bias", "magnitude"}
# The parameters that `target_parameters` can name, in the order in which peft wraps those of one module.
_PARAMETERS = ("weight", "gate_up_proj", "up_proj", "down_proj")
_DESCRIPTIONS: dict[Role, str] = {
    "a": "`lora_A`",
    "b": "`lora_B`",
    "embedding_a": "`lora_embedding_A`",
    "embedding_b": "`lora_embedding_B`",
    "lora_bias": "the bias of `lora_bias`",
    "magnitude": "the magnitude of `use_dora`",
    "tokens": "the delta of `trainable_token_indices`",
    "weight": "the weight",
    "copy": "the weight",
    "bias": "the bias",
}
_LAYER = re.compile(r"(.*?\.)(\d+)(\.\D*\d?)")


@dataclass(frozen=True)
class Matched:
    terms: dict[Target, Term]
    # It replaces weights, and the model's own are not downloaded yet. So some terms are missing.
    awaits_values: bool

    @property
    def rank(self) -> int:
        return max((term.rank for term in self.terms.values()), default=0)

    @property
    def values(self) -> int:
        return sum(term.values for term in self.terms.values())

    def widened(self) -> Adapter:
        layers = {target: term.widened() for target, term in self.terms.items()}
        return Adapter(*({at.name: one for at, one in layers.items() if at.is_table == kind} for kind in (False, True)))


def match(adapter: StoredAdapter, base: BaseModel, max_rank: int | None = None) -> Matched:
    matched = _Matcher(adapter, base).run()
    if max_rank and matched.rank > max_rank:
        term = max(matched.terms.values(), key=lambda term: term.rank)
        cause = ", since it replaces weights there" * term.replaces_rows
        why = f"it has rank {term.rank} in `{term.linear.name}`{cause}, and --max-lora-rank is {max_rank}"
        remedy = f"Start the server with --max-lora-rank {term.rank}"
        raise Failure(f"The rank of the adapter in {adapter.folder} is too high", why, remedy)
    return matched


def saved_tables(modules: list[Module], base: BaseModel) -> dict[Target, Array]:
    """The embedding and the output head that peft would end up with, of those that the adapter replaces."""
    saved = {base.target(module.name): module.tensors for module in modules}
    embedding, head = (saved.get(target, {}) for target in (base.embedding, base.head))
    shared = [own["weight"] for own in (head, embedding) if base.is_tied and "weight" in own]
    tables = {}
    for target, own in ((base.embedding, embedding), (base.head, head)):
        if (weight := own.get("copy", shared[0] if shared else own.get("weight"))) is not None:
            tables[target] = weight
    return tables


class _Matcher:
    def __init__(self, adapter: StoredAdapter, base: BaseModel) -> None:
        self._adapter, self._config, self._base = adapter, adapter.config, base
        self._terms: dict[Target, Term] = {}
        self._weights: dict[Target, Array] = {}
        self._rows: dict[Target, dict[int, Array]] = {}
        self._awaits_values = False

    def run(self) -> Matched:
        base, modules = self._base, [module for module in by_module(self._adapter) if self._runs(module)]
        self._weights = saved_tables(modules, base)
        for table in self._weights.values():
            self._refuse_resized(table)
        for module in modules:
            if _FACTORS & module.tensors.keys():
                self._add_factors(module)
            if module.tensors.keys() - _FACTORS:
                self._add_replacements(module)
        self._require_all_layers(modules)
        if base.is_tied and base.embedding in self._rows:
            self._rows.setdefault(base.head, self._rows[base.embedding])
        for target in dict.fromkeys([*self._weights, *self._rows]):
            if base.has_values:
                self._term(target).replace_rows(base, target, self._weights.get(target), self._rows.get(target, {}))
            else:
                self._awaits_values = True
        terms = {target: term for target, term in self._terms.items() if term.factors or term.bias is not None}
        if base.on_gpu:
            self._require_room_in_slots(terms)
        return Matched(terms, self._awaits_values)

    def _require_room_in_slots(self, terms: dict[Target, Term]) -> None:
        """A GPU's slots have the highest rank in every layer."""
        without_room, by_head = self._base.without_room, self._base.applied_by_head
        for (name, _), term in terms.items():
            if name in without_room:
                what, remedy = f"changes `{name}`, which is {without_room[name]}", MERGE
            elif term.magnitude is not None and name in by_head:
                what, remedy = f"has `use_dora` on `{name}`", MERGE
            elif term.replaces_rows and term.rank >= term.linear.inputs:
                what, remedy = f"replaces the weight of `{name}`", _SERVE_ALONE
            else:
                continue
            raise self._refusal(f"it {what}, and a GPU has no room for that", f"{remedy}; or pass --device cpu")

    def _runs(self, module: Module) -> bool:
        if not is_in_vision_tower(module.name):
            return not self._base.never_runs(module.name)
        # Training on text alone leaves B at zero in a tower, though `all-linear` puts LoRAs there.
        factor = module.tensors.get("b", module.tensors.get("embedding_a"))
        is_untrained = factor is not None and not factor.any() and module.tensors.keys() <= _FACTORS
        if self._base.takes_images and not is_untrained:
            why = f"it changes `{module.name}`, and all requests share one vision tower"
            raise self._refusal(why, f"{MERGE}. To serve it for text only, pass --max-images 0")
        return False

    def _add_factors(self, module: Module) -> None:
        base, config = self._base, self._config
        names = [f"{module.name}.{name}" for name in _PARAMETERS]
        parameters = [name for name in filter(config.targets_parameter, names) if self._is_parameter(name)]
        if module.depth >= max(len(parameters), 1):
            why = f"`target_parameters` puts a LoRA on something in `{module.name}` that is not a layer's weight"
            raise self._refusal(why, MERGE)
        name = parameters[-1 - module.depth] if parameters else module.name
        if parameters and (stacked := base.stacked_experts(name)):
            return self._add_experts(module, name, *stacked)
        if (target := base.target(module.name)) is None:
            raise self._no_place(module.name)
        is_tied_head = target == base.head and config.ensures_tying
        if config.names_targets and not (parameters or is_tied_head or config.targets(name)):
            raise self._mismatch(f"there is a LoRA for `{name}`, which `target_modules` does not select")
        term, rank, expected = self._term(target), config.rank(name), set[Role]()
        outputs, inputs = term.linear.outputs, term.linear.inputs

        def take(role: Role, *shape: int) -> Array:
            expected.add(role)
            return self._take(module, role, shape)

        if target.is_table:
            b, a = take("embedding_a", rank, outputs).T, take("embedding_b", inputs, rank).T
        else:
            a, b = take("a", rank, inputs), take("b", outputs, rank)
        term.factors.append((a, b, config.scale(name)))
        if config.has_magnitudes:
            term.magnitude = take("magnitude", inputs if target.is_table else outputs)
        if config.has_lora_bias:
            term.lora_bias = take("lora_bias", outputs).astype(np.float32) * np.float32(config.scale(name))
        if surplus := (_FACTORS & module.tensors.keys()) - expected:
            raise self._mismatch(f"`{name}` has {_DESCRIPTIONS[min(surplus)]}, which the config does not ask for")

    def _is_parameter(self, name: str) -> bool:
        module, _, own = name.rpartition(".")
        return bool(self._base.stacked_experts(name) or (own == "weight" and self._base.target(module)))

    def _add_experts(self, module: Module, parameter: str, experts: ExpertLayers, stack: str) -> None:
        """peft keeps the factors of all experts in one pair: expert by expert in A, and interleaved in B."""
        parts = experts.parts[-1:] if stack == "down_proj" else experts.parts[:-1]
        first = self._base.layers[Target(f"{experts.name}.0.{parts[0]}", False)]
        rank, scale, count = self._config.rank(parameter), self._config.scale(parameter), experts.count
        size, outputs = first.outputs, first.outputs * len(parts)
        a = self._take(module, "a", (rank * count, first.inputs)).reshape(count, rank, -1)
        b = self._take(module, "b", (outputs, rank * count)).reshape(outputs, rank, count)
        b = np.ascontiguousarray(b.transpose(2, 0, 1))
        for at, part in enumerate(parts):
            rows = slice(at, None, len(parts)) if experts.interleaved else slice(at * size, (at + 1) * size)
            for index in range(count):
                term = self._term(Target(f"{experts.name}.{index}.{part}", False))
                term.factors.append((a[index], b[index, rows], scale))

    def _add_replacements(self, module: Module) -> None:
        base, saved = self._base, module.tensors
        role: Role = "copy" if "copy" in saved else "weight"
        if (target := base.target(module.name)) is None:
            for own, values in saved.items():
                self._require_unchanged(f"{module.name}.{'bias' if own == 'bias' else 'weight'}", values)
            return
        linear = base.layers[target]
        if role in saved:
            shape = (linear.inputs, linear.outputs) if linear.transposed else (linear.outputs, linear.inputs)
            weight = self._take(module, role, shape)
            self._weights.setdefault(target, weight.T if linear.transposed else weight)
        if "bias" in saved:
            if not linear.bias:
                raise self._other_model(f"it has a bias for `{module.name}`, and the model has none")
            self._term(target).bias = self._take(module, "bias", (linear.outputs,))
        if "tokens" in saved:
            tokens = self._config.trainable_tokens(module.name, is_embedding=target == base.embedding)
            # peft may save the embedding's rows a second time, under the head that is tied to it.
            if not tokens and target == base.head and base.is_tied:
                return
            if len(tokens) != len(saved["tokens"]):
                counts = f"{len(tokens)} ids for {len(saved['tokens'])} rows"
                raise self._mismatch(f"`trainable_token_indices` has {counts} of `{module.name}`")
            if max(tokens, default=0) >= linear.outputs:
                raise self._other_model(f"it trains token {max(tokens)}, and the model has {linear.outputs} tokens")
            rows = self._take(module, "tokens", (len(tokens), linear.inputs))
            self._rows[target] = dict(zip(tokens, rows, strict=True))

    def _require_unchanged(self, parameter: str, values: Array) -> None:
        """For what is the same in every request, such as a norm."""
        base, name = self._base, self._base.own_name(parameter)
        if name not in base.shapes:
            raise self._no_place(parameter.rpartition(".")[0])
        if values.shape != base.shapes[name]:
            raise self._other_model(f"`{parameter}` is {list(values.shape)}, not {list(base.shapes[name])}")
        if not base.has_values:
            self._awaits_values = True
        elif not np.array_equal(values.astype(np.float32), base.tensors[name].read().astype(np.float32)):
            field = "bias" if parameter.endswith(".bias") else "modules_to_save"
            why = f"through `{field}` it replaces `{parameter}`, which is the same for all requests"
            raise self._refusal(why, _SERVE_ALONE)

    def _refuse_resized(self, table: Array) -> None:
        linear = self._base.layers[self._base.embedding]
        if table.shape[1:] == (linear.inputs,) and len(table) != linear.outputs:
            why = f"its embedding was resized to {len(table)} tokens, and the model has {linear.outputs}"
            raise self._refusal(why, _SERVE_ALONE)

    def _require_all_layers(self, modules: list[Module]) -> None:
        """An adapter for a shallower model of the same width would fit tensor by tensor."""
        if not self._config.names_targets:
            return
        present = {module.name for module in modules if _FACTORS & module.tensors.keys()}
        if missing := [f"`{name}`" for name in self._counterparts(present) if self._config.targets(name)]:
            why = f"`target_modules` selects {some(missing, 2)}, for which it has no tensors"
            raise self._other_model(why, "If they were left out on purpose, list them in `exclude_modules`")

    def _counterparts(self, present: set[str]) -> Iterator[str]:
        """The same modules in the model's other layers."""
        kinds = {(parts[1], parts[3]) for name in present if (parts := _LAYER.fullmatch(name))}
        for index in range(self._base.depth):
            names = (f"{before}{index}{after}" for before, after in sorted(kinds))
            yield from (name for name in names if name not in present and self._base.target(name))

    def _term(self, target: Target) -> Term:
        if target not in self._terms:
            self._terms[target] = Term(self._base.layers[target])
        return self._terms[target]

    def _take(self, module: Module, role: Role, shape: tuple[int, ...]) -> Array:
        if (values := module.tensors.get(role)) is None:
            raise self._mismatch(f"`{module.name}` lacks {_DESCRIPTIONS[role]}")
        if values.shape == shape:
            return values
        why = f"{_DESCRIPTIONS[role]} of `{module.name}` is {list(values.shape)}"
        if not values.size:
            remedy = "Save it again. Under DeepSpeed's ZeRO-3 or FSDP, gather the parameters first"
            raise Failure(f"The adapter in {self._adapter.folder} has empty tensors", why, remedy)
        if role in ("a", "embedding_a") and values.ndim == 2 and values.shape[1] == shape[1]:
            raise self._mismatch(f"{why}, but `r` and `rank_pattern` make it {list(shape)}")
        raise self._other_model(f"{why}, and the model needs {list(shape)}")

    def _no_place(self, module: str) -> Failure:
        if self._base.own_name(f"{module}.weight") in self._base.shapes:
            return self._refusal(f"it has a LoRA for `{module}`, which is not a linear layer or an embedding", MERGE)
        return self._other_model(f"it changes `{module}`, which the model does not have")

    def _refusal(self, why: str, remedy: str) -> Failure:
        return Failure(f"Cannot serve the adapter in {self._adapter.folder}", why, remedy)

    def _mismatch(self, why: str) -> Failure:
        return Failure(f"The adapter in {self._adapter.folder} does not match its {ADAPTER_CONFIG}", why, SAVE_AGAIN)

    def _other_model(self, why: str, otherwise: str = "") -> Failure:
        remedy = "Serve it on the model that it was trained on"
        remedy += f", which its config gives as {self._config.base_model}" if self._config.base_model else ""
        what = f"The adapter in {self._adapter.folder} is for another model"
        return Failure(what, why, f"{remedy}. {otherwise}" if otherwise else remedy)
