"""Finds and loads a model's class in transformers, and turns what that raises into failures."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import weights_mismatch
from text_gen.errors import Failure
from text_gen.models.shared_keys import own_classes


@dataclass(frozen=True)
class Source:
    folder: Path
    config: Any
    auto_class: Any
    trust_remote_code: bool
    # A further remedy for when the model's code fails.
    way_out: str

    @staticmethod
    def find(folder: Path, *, trust_remote_code: bool) -> "Source":
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        fields = Config.read(folder)
        has_own_code = bool(own_classes(fields))
        runs_own_code = has_own_code and trust_remote_code
        model_type = fields.text("model_type", "custom" if has_own_code else None)
        if model_type not in transformers.CONFIG_MAPPING and not runs_own_code:
            raise _unknown_type(model_type, has_own_code=has_own_code)
        with explained(f"transformers cannot read {fields.path}", _way_out(model_type, runs_own_code=runs_own_code)):
            if runs_own_code:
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
        has_own_class = trust_remote_code and fields.within("auto_map").has(auto_class.__name__)
        if not has_own_class and (type(config) not in known or _is_encoder(config)):
            why = f"transformers {transformers.__version__} knows `{model_type}`, but not as such a model"
            raise Failure("This model does not generate text", why, "Choose a causal or an encoder-decoder model")
        return Source(folder, config, auto_class, trust_remote_code, _way_out(model_type, runs_own_code=runs_own_code))

    def explained(self, what: str) -> AbstractContextManager[None]:
        return explained(what, self.way_out)

    def load(self, dtype: torch.dtype) -> Any:
        with self.explained("transformers cannot load the model"):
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
