"""Tiny configs for the tests that every native family gets. `families.py` gathers the files of this folder.

A case is named by a model type, and by further words if it is a variant. A file may define:

- `FAMILIES`: by type, the fields of its config;
- `VARIANTS`: by case, the fields that differ from those of its family, to take another branch of the family's file;
- `WRAPPERS`: by case, a `Wrapper`;
- `ADJUST`: by case, a function that is given the saved folder, to make it as the model is published;
- `UNREAD`: by type, why the family need not read some keys of transformers, and a pattern that matches them.
"""

from typing import NamedTuple

WINDOW = {"sliding_window": 20}
EXPERTS = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SMALL = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 2}
LINEAR = {"rope_type": "linear", "factor": 3.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER = {"vision_config": VISION | {"image_size": 28, "patch_size": 14}}


class Wrapper(NamedTuple):
    """A model with towers. `text` is the case of its text model, and `fields` are the rest of its config."""

    text: str
    fields: dict
