"""Finds and loads a model's class in transformers, and turns what that raises into failures."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from text_gen import formats
from text_gen.backends.fallback import traits
from text_gen.backends.fallback.widening import Storage
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor, read_tensors, weights_mismatch
from text_gen.checkpoint.wrappers import text_config
from text_gen.errors import Failure
from text_gen.formats.dequantized import Widen, dequantized, widen
from text_gen.formats.schemes import Scheme
from text_gen.models.shared_keys import own_classes, standard_type

# Where a wrapper's checkpoint has its text model.
_TEXT_PREFIX = r"^(?:\w+\.)*(?:language_model|text_model|llm)\."


@dataclass(frozen=True)
class Source:
    folder: Path
    config: Any
    auto_class: Any
    trust_remote_code: bool
    # A further remedy for when the model's code fails.
    way_out: str
    # Only the text model of a wrapper is loaded.
    is_unwrapped: bool = False
    # Those of a quantized checkpoint, which transformers is given in floats.
    schemes: Sequence[Scheme] = ()
    widen: Widen = widen

    @staticmethod
    def find(folder: Path, *, trust_remote_code: bool, keep_wrapper: bool = False) -> "Source":
        """With `keep_wrapper`, a wrapper that transformers knows runs on its own class, towers and all."""
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        whole = Config.read(folder)
        has_own_code = bool(own_classes(whole))
        runs_own_code = has_own_code and trust_remote_code
        keep_wrapper = keep_wrapper and whole.text("model_type", "") in transformers.CONFIG_MAPPING
        fields = whole if runs_own_code or keep_wrapper else _servable_part(whole)
        model_type = standard_type(fields.text("model_type", "custom" if has_own_code else None))
        if model_type not in transformers.CONFIG_MAPPING and not runs_own_code:
            raise _unknown_type(model_type, has_own_code=has_own_code)
        if not runs_own_code and (reason := traits.NOT_FROM_TEXT.get(model_type)):
            raise traits.needs_more_than_text(model_type, reason)
        way_out = _way_out(model_type, runs_own_code=runs_own_code)
        with explained(f"transformers cannot read {fields.path}", way_out):
            if runs_own_code:
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
            else:
                # From our own reading of the file, which takes more encodings.
                with TemporaryDirectory() as clean:
                    Path(clean, "config.json").write_text(json.dumps(fields.fields | {"model_type": model_type}))
                    config = transformers.AutoConfig.from_pretrained(clean, trust_remote_code=False)
        auto_class = _auto_class(config, model_type, whole.within("auto_map").fields if trust_remote_code else ())
        # Emu3's causal class is its text model alone, but does not know where the wrapper stores that.
        is_unwrapped = fields is not whole or model_type == "emu3"
        for own in (config, config.get_text_config(decoder=True)):
            vars(own).pop("quantization_config", None)
        return Source(
            folder, config, auto_class, trust_remote_code, way_out, is_unwrapped, formats.stored_schemes(whole)
        )

    def bare(self) -> Any:
        """The model with no weights."""
        with self.explained("transformers cannot build the model"), torch.device("meta"):
            return self.auto_class.from_config(self.config, trust_remote_code=self.trust_remote_code)

    def as_floats(self, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not self.schemes:
            return stored
        transposed = {name.rpartition(".")[2] for name, own in self.bare().named_modules() if isinstance(own, Conv1D)}
        return dequantized(self.schemes, stored, transposed, self.widen)

    def explained(self, what: str) -> AbstractContextManager[None]:
        return explained(what, self.way_out)

    def load(self, dtype: torch.dtype, storage: Storage | None = None) -> Any:
        """With a `storage`, `dtype` is float32, and the matrices stay as they are stored."""
        with self.explained("transformers cannot load the model"):
            from_pretrained = (
                self._from_floats()
                if self.schemes
                else partial(self.auto_class.from_pretrained, self.folder, **self.options())
            )
            with self.narrowing(storage):
                model, report = from_pretrained(dtype=dtype)
        # transformers fills in what it did not find with random numbers.
        if faults := tensor_faults(report):
            raise weights_mismatch(faults)
        model = traits.text_part(model).requires_grad_(False)
        if storage:
            storage.widen(model)
        elif _has_unaligned_experts(model):
            model.set_experts_implementation("eager")
        return model

    def _from_floats(self) -> Callable[..., Any]:
        bare, tensors = self.bare(), self.as_floats(read_tensors(self.folder))
        # The class may be that of the text model alone, and then has only its part of the config.
        options = self.options() | {"config": bare.config}
        if (self.folder / "generation_config.json").exists():
            options["generation_config"] = transformers.GenerationConfig.from_pretrained(self.folder)
        lazy = {name: _Unread(tensor) for name, tensor in tensors.items()}
        return partial(type(bare).from_pretrained, None, state_dict=lazy, **options)

    def narrowing(self, storage: Storage | None) -> AbstractContextManager[None]:
        if storage is None:
            return nullcontext()
        return storage.narrowing(getattr(self.config.get_text_config(decoder=True), "vocab_size", 0))

    def is_outside(self, tensor: str, stored: Collection[str]) -> bool:
        """Whether a tensor, by the name that transformers reports, belongs to the wrapper around what is loaded."""
        return self.is_unwrapped and tensor in stored and any(re.match(_TEXT_PREFIX, name) for name in stored)

    def options(self) -> dict[str, Any]:
        renames = {rf"{_TEXT_PREFIX}lm_head\.": "lm_head.", rf"{_TEXT_PREFIX}(?:model\.)?": "model."}
        return {
            "config": self.config,
            "trust_remote_code": self.trust_remote_code,
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
            # Else it may fetch compiled code from the Hub.
            "use_kernels": False,
        } | ({"key_mapping": renames} if self.is_unwrapped else {})


@dataclass(frozen=True)
class _Unread:
    """transformers slices each tensor when it needs it, as it does those of a file."""

    tensor: Tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        return as_torch(self.tensor)[index]


def as_torch(tensor: Tensor) -> torch.Tensor:
    """By way of integers, since torch does not know NumPy's bfloat16 and FP8."""
    values = np.require(tensor.read(), requirements=("C", "W"))
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, values.dtype.name))


def _servable_part(config: Config) -> Config:
    """The text model of a plain wrapper, if transformers has a class for it alone."""
    text = text_config(config)
    return text if standard_type(text.text("model_type", "")) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else config


def _auto_class(config: Any, model_type: str, own_classes: Collection[str]) -> Any:
    """A multimodal class holds its towers too, and is given only text."""
    if config.is_encoder_decoder:
        choices = [("AutoModelForSeq2SeqLM", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)]
    else:
        choices = [("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING)]
    if choices[0][0] in own_classes:
        return getattr(transformers, choices[0][0])
    choices.append(("AutoModelForMultimodalLM", transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING))
    name = next((name for name, known in choices if type(config) in known), None)
    if name is None or _is_encoder(config):
        why = f"transformers {transformers.__version__} knows `{model_type}`, but not as such a model"
        raise Failure("This model does not generate text", why, "Choose a causal or an encoder-decoder model")
    return getattr(transformers, name)


def _is_encoder(config: Any) -> bool:
    """An encoder such as BERT also has a causal class, which would look at later tokens."""
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes


def tensor_faults(report: dict[str, Any]) -> list[str]:
    wrong = sorted(report["mismatched_keys"])
    return [f"`{name}` is missing" for name in sorted(report["missing_keys"])] + [
        f"`{name}` has shape {list(stored)}, not {list(expected)}" for name, stored, expected in wrong
    ]


@contextmanager
def explained(what: str, way_out: str = "") -> Iterator[None]:
    """transformers and a repository's code may raise anything, and none of it is a bug of ours."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        remedy = f"Check that the model works with transformers {transformers.__version__}, or try another release"
        raise Failure(what, why, remedy + way_out) from error


def _way_out(model_type: str, *, runs_own_code: bool) -> str:
    """A model's own code is often older than the transformers that has since taken its family in."""
    if runs_own_code and model_type in transformers.CONFIG_MAPPING:
        return f". Without --trust-remote-code, it is served as a standard `{model_type}` and its own code is skipped"
    return ""


def _unknown_type(model_type: str, *, has_own_code: bool) -> Failure:
    why = f"it is not a native family, and transformers {transformers.__version__} does not know it either"
    remedy = (
        "The model comes with its own Python code. Read that, and then pass --trust-remote-code to run it"
        if has_own_code
        else "Run `pip install --upgrade transformers`, or check `model_type` in config.json"
    )
    return Failure(f"The model type `{model_type}` is unknown", why, remedy)


def _has_unaligned_experts(model: Any) -> bool:
    """By default they go through torch's grouped product, which refuses rows that are no multiple of 16 bytes."""
    stacks = [own for name, own in model.named_parameters() if own.dim() == 3 and "experts" in name]
    return any(size * own.itemsize % 16 for own in stacks for size in own.shape[1:])
