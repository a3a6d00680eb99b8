"""Joins a checkpoint's vision tower to its text model and to the server's limits."""

from dataclasses import replace

from text_gen.checkpoint.wrappers import text_config
from text_gen.engine.messages import ImageInputs, Limits
from text_gen.layers.decoder import Decoder
from text_gen.options import ShardOptions
from text_gen.vision.messages import Setup
from text_gen.vision.support import Tower


class Images:
    def __init__(self, tower: Tower, model: Decoder, options: ShardOptions, device: str, dtype: str) -> None:
        self._setup, self._options = Setup(tower, options.max_image_pixels, device, dtype), options
        row_width = model.vocabulary.embedding.inputs * (1 + tower.deepstack_features)
        pad = next((one for one in text_config(tower.config).ids("pad_token_id") if one < model.vocabulary.size), 0)
        self.inputs = ImageInputs(tower.token_id, row_width, pad)
        self.markers = tower.family.markers(tower.tokens)
        self.is_bidirectional = model.has_bidirectional_images

    def prepare(self, limits: Limits, context_length: int) -> None:
        """Makes `encoder`, which starts nothing yet."""
        from text_gen.vision.encoder import Encoder

        tower = self._setup.tower
        if not self._options.max_image_tokens:
            # By the flags and not by the free memory, so that every replica gives an image the same tokens.
            lengths = (limits.max_total_tokens or context_length, limits.cache_tokens, self._options.max_input_tokens)
            tower = replace(tower, most_rows=min(tower.most_rows, max(1, min(filter(None, lengths)) * 3 // 4)))
        self.encoder = Encoder(replace(self._setup, tower=tower), self.inputs.row_width)
