"""What differs among the models that take images.

transformers' image processors and towers do the work. Its classes that join them to a tokenizer need torchvision, so
the text that stands for an image is written here, and tests hold it to theirs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from text_gen.checkpoint.config import Config


class Markers(NamedTuple):
    placeholder: str
    before: str = ""
    after: str = ""


class Expansion(NamedTuple):
    replacement: str
    grid_width: int = 0


@dataclass(frozen=True)
class Family:
    # Names in transformers.
    model_class: str
    processor_class: str
    # For a config that leaves it out.
    image_token_id: int

    # The modules of the model that make embeddings of pixels.
    parts: ClassVar[tuple[str, ...]]
    # By the names under which the tokenizer's or the processor's settings may give others.
    tokens: ClassVar[dict[str, str]]
    # What the image processor returns for `get_image_features`.
    inputs: ClassVar[tuple[str, ...]]

    def markers(self, tokens: Mapping[str, str]) -> Markers:
        return Markers(tokens["image_token"])

    def deepstack_features(self, vision_config: Config) -> int:
        """How many of the text model's first layers have a feature of the image added after them."""
        return 0

    def settings(self, processor: Any, config: Any, size: tuple[int, int], most_rows: int) -> dict[str, Any]:
        """The image processor's arguments for an image of that size. They shrink one that would pass `most_rows`."""
        return {}

    def expand(self, processed: Any, config: Any, tokens: Mapping[str, str]) -> Expansion:
        raise NotImplementedError

    def tower_inputs(self, processed: Any, rows: int) -> dict[str, Any]:
        """A batch whose first image is the one to encode."""
        return {name: processed[name] for name in self.inputs if name in processed}


class Idefics3(Family):
    """Square tiles, line by line, and then the whole image as one more."""

    parts = ("vision_model", "connector")
    tokens: ClassVar = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }
    inputs = ("pixel_values", "pixel_attention_mask")

    def settings(self, processor: Any, config: Any, size: tuple[int, int], most_rows: int) -> dict[str, Any]:
        tile, most_tiles = processor.max_image_size["longest_edge"], most_rows // self._rows_of_tile(config) - 1
        edge = processor.size.longest_edge if processor.do_image_splitting else None
        return {"return_row_col_info": True} | (_within(edge, size, tile, most_tiles) if edge else {})

    def expand(self, processed: Any, config: Any, tokens: Mapping[str, str]) -> Expansion:
        mark, tile = tokens["fake_image_token"], tokens["image_token"] * self._rows_of_tile(config)
        lines = [
            "".join(f"{mark}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(processed["cols"][0][0])) + "\n"
            for row in range(processed["rows"][0][0])
        ]
        whole = mark + tokens["global_image_token"] + tile + mark
        return Expansion("".join(lines) + "\n" + whole if lines else whole)

    @staticmethod
    def _rows_of_tile(config: Any) -> int:
        return int((config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2)


class Qwen(Family):
    """One grid at the image's own resolution."""

    parts = ("visual",)
    tokens: ClassVar = {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    inputs = ("pixel_values", "image_grid_thw")

    def markers(self, tokens: Mapping[str, str]) -> Markers:
        return Markers(tokens["image_token"], tokens["vision_start_token"], tokens["vision_end_token"])

    def settings(self, processor: Any, config: Any, size: tuple[int, int], most_rows: int) -> dict[str, Any]:
        # Despite their names, both are areas.
        most = most_rows * (processor.patch_size * processor.merge_size) ** 2
        # A small image is scaled up to the least area, and rounded up from there.
        least = processor.size.shortest_edge if processor.size.shortest_edge < most else most // 2
        return {"size": {"shortest_edge": least, "longest_edge": min(most, processor.size.longest_edge)}}

    def expand(self, processed: Any, config: Any, tokens: Mapping[str, str]) -> Expansion:
        _, height, width = (processed["image_grid_thw"][0] // config.vision_config.spatial_merge_size).tolist()
        return Expansion(tokens["image_token"] * (height * width), width)


class Qwen3Vl(Qwen):
    def deepstack_features(self, vision_config: Config) -> int:
        layers = vision_config.with_defaults(deepstack_visual_indexes=[8, 16, 24]).ids("deepstack_visual_indexes")
        return len({layer for layer in layers if layer < vision_config.count("depth", 27)})


class Gemma3(Family):
    """One square, whatever the image's shape."""

    parts = ("vision_tower", "multi_modal_projector")
    tokens: ClassVar = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    inputs = ("pixel_values",)

    def markers(self, tokens: Mapping[str, str]) -> Markers:
        return Markers(tokens["boi_token"])

    def settings(self, processor: Any, config: Any, size: tuple[int, int], most_rows: int) -> dict[str, Any]:
        # transformers also crops only if the call asks for it, whatever the files say.
        return {"do_pan_and_scan": False}

    def expand(self, processed: Any, config: Any, tokens: Mapping[str, str]) -> Expansion:
        rows = tokens["image_token"] * config.mm_tokens_per_image
        return Expansion(f"\n\n{tokens['boi_token']}{rows}{tokens['eoi_token']}\n\n")


class Gemma4(Family):
    """A grid of the image's shape, within the budget that the processor's settings give."""

    parts = ("vision_tower", "embed_vision")
    tokens: ClassVar = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    inputs = ("pixel_values", "image_position_ids")

    def expand(self, processed: Any, config: Any, tokens: Mapping[str, str]) -> Expansion:
        rows = tokens["image_token"] * int(processed["num_soft_tokens_per_image"][0])
        return Expansion(tokens["boi_token"] + rows + tokens["eoi_token"])


class Mistral3(Family):
    """A grid at the image's own resolution, with a token at the end of each line."""

    parts = ("vision_tower", "multi_modal_projector")
    tokens: ClassVar = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
    inputs = ("pixel_values", "image_sizes")

    def settings(self, processor: Any, config: Any, size: tuple[int, int], most_rows: int) -> dict[str, Any]:
        cell, edge = self._cell(config), processor.size.longest_edge
        return {"patch_size": cell} | (_within(min(edge, max(size)), size, cell, most_rows) if edge else {})

    def expand(self, processed: Any, config: Any, tokens: Mapping[str, str]) -> Expansion:
        height, width = (int(side) // self._cell(config) for side in processed["image_sizes"][0])
        lines = [tokens["image_token"] * width] * height
        return Expansion(tokens["image_break_token"].join(lines) + tokens["image_end_token"])

    def tower_inputs(self, processed: Any, rows: int) -> dict[str, Any]:
        # transformers fails on a batch that makes a single row, as an icon alone does.
        return {name: processed[name].repeat(2 if rows == 1 else 1, axis=0) for name in self.inputs}

    @staticmethod
    def _cell(config: Any) -> int:
        return int(config.vision_config.patch_size * config.spatial_merge_size)


def _within(edge: int, size: tuple[int, int], cell: int, most_cells: int) -> dict[str, Any]:
    """A shorter edge, if the image would take over `most_cells` squares with its long side scaled to `edge`."""

    def cells(edge: int) -> int:
        return math.ceil(edge / cell) * math.ceil(edge * min(size) / max(size) / cell)

    shorter = (count * cell for count in range(edge // cell, 0, -1) if cells(count * cell) <= most_cells)
    return {} if cells(edge) <= most_cells else {"size": {"longest_edge": next(shorter, cell)}}


_QWEN_PROCESSOR = "Qwen2VLImageProcessorPil"
# By `model_type`.
FAMILIES: dict[str, Family] = {
    "gemma3": Gemma3("Gemma3Model", "Gemma3ImageProcessorPil", 262_144),
    "gemma4": Gemma4("Gemma4Model", "Gemma4ImageProcessorPil", 258_880),
    "idefics3": Idefics3("Idefics3Model", "Idefics3ImageProcessorPil", 128_257),
    "mistral3": Mistral3("Mistral3Model", "PixtralImageProcessorPil", 10),
    "qwen3_5": Qwen("Qwen3_5Model", _QWEN_PROCESSOR, 248_056),
    "qwen3_5_moe": Qwen("Qwen3_5MoeModel", _QWEN_PROCESSOR, 248_056),
    "qwen3_vl": Qwen3Vl("Qwen3VLModel", _QWEN_PROCESSOR, 151_655),
    "qwen3_vl_moe": Qwen3Vl("Qwen3VLMoeModel", _QWEN_PROCESSOR, 151_655),
    "smolvlm": Idefics3("SmolVLMModel", "SmolVLMImageProcessorPil", 128_257),
}
