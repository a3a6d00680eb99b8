"""Finds and loads a model's class in transformers, and turns what that raises into failures."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import weights_mismatch
from text_gen.errors import Failure


@dataclass(frozen=True)
class Source:
    folder: Path
    config: Any
    auto_class: Any
    trust_remote_code: bool

    @staticmethod
    def find(folder: Path, *, trust_remote_code: bool) -> "Source":
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        fields = Config.read(folder)
        model_type, own_classes = fields.text("model_type"), fields.within("auto_map").fields
        if model_type not in transformers.CONFIG_MAPPING and not (own_classes and trust_remote_code):
            raise _unknown_type(model_type, has_own_code=bool(own_classes))
        with explained(f"transformers cannot read {fields.path}"):
            if own_classes and trust_remote_code:
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
            else:
                # From our own reading of the file, which takes more encodings.
                with TemporaryDirectory() as clean:
                    Path(clean, "config.json").write_text(json.dumps(fields.fields))
                    config = transformers.AutoConfig.from_pretrained(clean, trust_remote_code=False)
        auto_class: Any
        if config.is_encoder_decoder:
            auto_class, known = transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        else:
            auto_class, known = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        has_own_class = trust_remote_code and auto_class.__name__ in own_classes
        if not has_own_class and (type(config) not in known or _is_encoder(config)):
            why = f"transformers {transformers.__version__} knows `{model_type}`, but not as such a model"
            raise Failure("This model does not generate text", why, "Choose a causal or an encoder-decoder model")
        return Source(folder, config, auto_class, trust_remote_code)

    def load(self, dtype: torch.dtype) -> Any:
        with explained("transformers cannot load the model"):
            model, report = self.auto_class.from_pretrained(self.folder, **self.options(), dtype=dtype)
        # transformers fills in what it did not find with random numbers.
        if faults := tensor_faults(report):
            raise weights_mismatch(faults)
        return model.requires_grad_(False)

    def options(self) -> dict[str, Any]:
        return {
            "config": self.config,
            "trust_remote_code": self.trust_remote_code,
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
            # Else it may fetch compiled code from the Hub.
            "use_kernels": False,
        }


def _is_encoder(config: Any) -> bool:
    """An encoder such as BERT also has a causal class, which would look at later tokens."""
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes


def tensor_faults(report: dict[str, Any]) -> list[str]:
    wrong = sorted(report["mismatched_keys"])
    return [f"`{name}` is missing" for name in sorted(report["missing_keys"])] + [
        f"`{name}` has shape {list(stored)}, not {list(expected)}" for name, stored, expected in wrong
    ]


@contextmanager
def explained(what: str) -> Iterator[None]:
    """transformers and a repository's code may raise anything, and none of it is a bug of ours."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        remedy = f"Check that the model works with transformers {transformers.__version__}, or try another release"
        raise Failure(what, why, remedy) from error


def _unknown_type(model_type: str, *, has_own_code: bool) -> Failure:
    why = f"it is not a native family, and transformers {transformers.__version__} does not know it either"
    remedy = (
        "The model comes with its own Python code. Read that, and then pass --trust-remote-code to run it"
        if has_own_code
        else "Run `pip install --upgrade transformers`, or check `model_type` in config.json"
    )
    return Failure(f"The model type `{model_type}` is unknown", why, remedy)
