"""transformers' image processor, and its model with nothing but the vision tower and the projector."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from text_gen import formats
from text_gen.checkpoint.files import PROCESSOR
from text_gen.checkpoint.tensors import Tensor, read_tensors, weights_mismatch
from text_gen.errors import Failure
from text_gen.formats.dequantized import dequantized
from text_gen.vision.messages import BadImage, Encoded, NotEncoded
from text_gen.vision.support import Tower, tower_tensors


class Processor:
    def __init__(self, tower: Tower) -> None:
        self._tower, self.config = tower, _read_config(tower)
        # A plain image goes first, so that faulty settings are not blamed on a client's.
        try:
            self._processor = getattr(transformers, tower.family.processor_class).from_dict(tower.processor_settings)
            _, inputs = self.process(Image.new("RGB", (256, 128), "grey"))
        except MemoryError:
            raise
        except Exception as error:
            cause = error.__cause__ if isinstance(error, BadImage) else error
            raise _faulty_settings(" ".join(str(cause).split())[:200].rstrip(".")) from None
        if not np.isfinite(inputs["pixel_values"]).all():
            raise _faulty_settings("they turn pixels into NaN or infinity")

    def process(self, image: Image.Image, *, only_tokens: bool = False) -> tuple[Encoded, dict[str, NDArray[Any]]]:
        """The text for the image, and the tower's inputs."""
        family, tokens = self._tower.family, self._tower.tokens
        settings = family.settings(self._processor, self.config, image.size, self._tower.most_rows)
        if only_tokens:
            settings |= {"do_rescale": False, "do_normalize": False}
        try:
            processed = self._processor([image], return_tensors="np", **settings)
        except (ValueError, ZeroDivisionError) as error:
            why = f"the model's processor refuses {image.width} x {image.height} pixels ({error})"
            raise BadImage(f"{why}. Send it in another size or shape.") from error
        replacement, grid_width = family.expand(processed, self.config, tokens)
        encoded = Encoded(replacement, replacement.count(tokens["image_token"]), grid_width)
        return encoded, family.tower_inputs(processed, encoded.rows)


class Embedder:
    def __init__(self, tower: Tower, config: Any, device: str, dtype: str, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called often, here and in `embed`. It may raise, to stop the work."""
        stored = tower_tensors(tower.family, read_tensors(tower.config.path.parent, through_torch=True))
        if schemes := formats.stored_schemes(tower.config):
            stored = dequantized(schemes, stored)
        self._device, weights = torch.device(device), {}
        for name, tensor in stored.items():
            weights[name] = _read(tensor).to(getattr(torch, dtype))
            on_progress()
        self._model = _load(tower, config, weights, dtype).to(self._device)
        for module in self._model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda *_: on_progress())

    @torch.inference_mode()
    def embed(self, inputs: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        """A row for each image token: its embedding, and then the features that are added after the first layers."""
        tensors = {name: torch.from_numpy(values).to(self._device) for name, values in inputs.items()}
        tensors["pixel_values"] = tensors["pixel_values"].to(self._model.dtype)
        output = self._model.get_image_features(**tensors, return_dict=True)
        parts: Iterable[Any] = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
        rows = torch.cat([of_images[0] for of_images in parts], dim=-1)
        if not rows.isfinite().all():
            why = "the vision tower produced NaN or infinity, which is what an overflow of float16 does"
            raise NotEncoded(f"{why}. Restart with another --dtype, or download the model again.")
        return rows.cpu().float().numpy()


def _faulty_settings(why: str) -> Failure:
    what = f"The image processor's settings, in {' or '.join(PROCESSOR)}, do not work"
    return Failure(what, why, "Correct them or download them again, and restart the server")


def _read_config(tower: Tower) -> Any:
    fields = copy.deepcopy(tower.config.fields)
    # Whatever is quantized comes to transformers as floats.
    for section in (fields, *(one for one in fields.values() if isinstance(one, dict))):
        section.pop("quantization_config", None)
    return transformers.AutoConfig.for_model(**fields)


def _read(tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(tensor.read().astype(np.float32))


def _load(tower: Tower, config: Any, weights: dict[str, torch.Tensor], dtype: str) -> Any:
    whole: Any = getattr(transformers, tower.family.model_class)

    class WithoutText(whole):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            # This runs on the meta device, so the text model never takes memory.
            super().__init__(config)
            for name in dict(self.named_children()).keys() - tower.family.parts:
                delattr(self, name)

    model, report = WithoutText.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=getattr(torch, dtype),
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers would go on with random values in their place.
    faults = [f"`{name}` is missing" for name in sorted(report["missing_keys"])]
    faults += [
        f"`{name}` has shape {list(own)}, not {list(due)}" for name, own, due in sorted(report["mismatched_keys"])
    ]
    faults += [f"`{name}` has no place in the vision tower" for name in sorted(report["unexpected_keys"])]
    if faults:
        raise weights_mismatch(faults)
    return model
