"""The dense families that differ from Llama in a few points."""

from cases import Wrapper

MULTIPLIERS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.4,
}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER = {"vision_config": VISION | {"image_size": 28, "patch_size": 14}}

FAMILIES = {}

VARIANTS = {}

WRAPPERS = {
    "llava": Wrapper("llama", TOWER),
    "mistral3": Wrapper("mistral", TOWER | {"tie_word_embeddings": False}),
}
