"""The model that adapters are for, and its layers by the names that transformers gives them in memory."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_gen import formats, models
from text_gen.adapters.config import MERGE
from text_gen.backends.torch.adapter_layout import layers_without_room
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.tensors import Tensor
from text_gen.checkpoint.wrappers import text_config
from text_gen.errors import Failure
from text_gen.layers import layout
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.latent import HeadLinear
from text_gen.layers.lora import Adaptable
from text_gen.layers.split import Rank
from text_gen.layers.weights import Linear, find_all, linears
from text_gen.options import ModelOptions
from text_gen.vision.support import Tower, find_tower

_HEAD = re.compile(r"(\w+\.)*(lm_head|embed_out)")
# How the names in the text model start: in a wrapper, as transformers 5 or 4 has it, or in a plain model.
_TEXT_MODEL = re.compile(r"(\w+\.)*?(language_model|text_model)\.(model\.)?|model\.|")
_AUDIO = re.compile(r"(model\.)?(embed_)?audio(_\w+)?\.")
_VISION = re.compile(r"(model\.)?((embed_)?(vision|visual)(_\w+)?|connector|(mm|multi_modal)_projector)\.")
_LAYER = re.compile(r"\.(\d+)\.")
_STRETCH_ROWS = 2048


class Target(NamedTuple):
    """A layer that an adapter can change. An embedding and the output head that is tied to it are two of them."""

    name: str
    is_table: bool


class BaseModel:
    def __init__(self, config: Config, stored: Mapping[str, Tensor] | None, options: ModelOptions) -> None:
        """`stored` is None if the tensors cannot be seen yet."""
        try:
            model = models.describe(config, Rank(), trust_remote_code=options.trust_remote_code)
        except NotNative as reason:
            raise not_native(reason.why) from None
        self._config = text_config(config)
        self.tensors = layout.arrange(model, stored).tensors if stored else {}
        self.has_values = bool(stored) and all(tensor.source is not None for tensor in self.tensors.values())
        if self.has_values and (untied := layout.untied_if_needed(self._config, model, self.tensors)):
            self._config, model = untied, models.describe(untied, Rank())
        self.model, adaptable = model, Adaptable.of(model)
        self.on_gpu = options.on_gpu
        self.takes_images = isinstance(find_tower(config, stored, options), Tower)
        self.embedding = Target(model.vocabulary.embedding.pieces[0].linear.name, is_table=True)
        self.head = Target(model.vocabulary.head.pieces[0].linear.name, is_table=False)
        self.is_tied = self.embedding.name == self.head.name
        self.layers = {Target(one.name, False): one for one in linears(tuple(adaptable.linears))}
        self.layers |= {Target(one.name, True): one for one in linears(tuple(adaptable.embeddings))}
        self.shapes = model.tensors()
        self.depth = max((int(found[1]) + 1 for name in self.shapes if (found := _LAYER.search(name))), default=0)
        all_experts = [experts.stored for experts in find_all(Experts, model)]
        self._experts = {experts.name: experts for experts in all_experts}
        self._aliases = {start: own for experts in all_experts for start, own in experts.aliases}
        self._alias_starts = tuple(self._aliases)
        self._own_names: dict[str, str] = {}

    def own_name(self, parameter: str) -> str:
        """The family's name for a parameter outside the output head, whether or not the model has it."""
        if (name := self._own_names.get(parameter)) is None:
            prefix = self.embedding.name.partition(".")[0] + "."
            name = parameter if parameter in self.shapes else prefix + _TEXT_MODEL.sub("", parameter, count=1)
            if name not in self.shapes and name.startswith(self._alias_starts):
                start = next(filter(name.startswith, self._alias_starts))
                name = self._aliases[start] + name.removeprefix(start)
            # Hundreds of adapters ask for the same names.
            self._own_names[parameter] = name
        return name

    def target(self, module: str) -> Target | None:
        if _HEAD.fullmatch(module):
            return self.head
        name = self.own_name(f"{module}.weight").removesuffix(".weight")
        return next((target for is_table in (True, False) if (target := Target(name, is_table)) in self.layers), None)

    def stacked_experts(self, parameter: str) -> tuple[ExpertLayers, str] | None:
        """The experts that a parameter of three dimensions belongs to, and its own name among theirs."""
        name, _, own = self.own_name(parameter).rpartition(".")
        if (experts := self._experts.get(name)) is None:
            return None
        stacks = ("gate_up_proj" if len(experts.parts) == 3 else "up_proj", "down_proj")
        return (experts, own) if own in stacks else None

    def never_runs(self, module: str) -> bool:
        return bool(_AUDIO.match(module)) or self.own_name(f"{module}.weight").startswith(self.model.ignored)

    def stretches(self, target: Target) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        """A layer's weight as `(outputs, inputs)`, some rows at a time. It needs `has_values`."""
        linear = self._as_stored[target.name]
        step = _STRETCH_ROWS * linear.weight.granularity.outputs
        for start in range(0, linear.outputs, step):
            piece = linear.whole().take_outputs(range(start, start + step))
            values = linear.weight.read(piece, self.tensors, "float32")
            yield slice(start, start + step), values if isinstance(values, np.ndarray) else values.widened()

    @cached_property
    def without_room(self) -> dict[str, str]:
        """By name, what each layer is that a GPU cannot adapt."""
        return layers_without_room(self.model)

    @cached_property
    def applied_by_head(self) -> set[str]:
        return {linear.name for linear in linears(tuple(find_all(HeadLinear, self.model)))}

    @cached_property
    def _as_stored(self) -> dict[str, Linear]:
        weights = formats.choose_weights(self._config, self.model, self.tensors)
        return {linear.name: linear for linear in linears(models.describe(self._config, Rank(), weights))}


def is_in_vision_tower(module: str) -> bool:
    return bool(_VISION.match(module))


def not_native(reason: str) -> Failure:
    why = f"only native families do, and this one runs through transformers, since {reason}"
    return Failure("This model takes no adapters", why, MERGE)
