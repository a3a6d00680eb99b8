"""Tiny checkpoints that take images, with transformers' own processors, and what transformers answers with them."""

import copy
import importlib
import string
import sys
from typing import NamedTuple

import torch
import transformers
from cases import VISION
from checkpoints import VOCABULARY, load_reference
from families import fields_of, save_case
from tokenizers import Tokenizer, decoders, models


class Case(NamedTuple):
    # In `families`.
    wrapper: str
    fields: dict
    # A module of transformers, and a class in it.
    processor: str
    processor_settings: dict
    image_processor: str
    image_settings: dict
    # The first is the image token.
    tokens: dict
    # What the chat template writes for an image.
    written: str
    text_fields: dict | None = None


_TOWER = VISION | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 4}
_TILES = {f"row_{row}_{column}": f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)}
_IDEFICS3 = Case(
    "llava",
    {"model_type": "idefics3", "vision_config": _TOWER, "scale_factor": 2, "pad_token_id": 0},
    "idefics3.Idefics3Processor",
    {"image_seq_len": 16},
    "Idefics3ImageProcessorPil",
    {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    | {"end_of_utterance_token": "<end_of_utterance>"}
    | _TILES,
    "<image>",
)
_QWEN_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
_QWEN = Case(
    "qwen3_vl",
    {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
    "qwen3_vl.Qwen3VLProcessor",
    {"video_processor": None},
    "Qwen2VLImageProcessorPil",
    {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 4096 * 4096}},
    {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "<|vision_start|><|image_pad|><|vision_end|>",
)
_GEMMA4_TOWER = VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 160, "patch_size": 4}
_GEMMA4 = Case(
    "gemma4",
    {"vision_config": _GEMMA4_TOWER | {"pooling_kernel_size": 2, "use_clipped_linears": True}},
    "gemma4.Gemma4Processor",
    {"video_processor": None, "feature_extractor": None},
    "Gemma4ImageProcessorPil",
    {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "<|image|>",
)
CASES = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3._replace(
        fields=_IDEFICS3.fields | {"model_type": "smolvlm"},
        processor="smolvlm.SmolVLMProcessor",
        processor_settings={"image_seq_len": 16, "video_processor": None},
        image_processor="SmolVLMImageProcessorPil",
    ),
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN._replace(wrapper="qwen3_vl_moe"),
    "qwen3_5": _QWEN._replace(wrapper="qwen3_5", fields={"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": _QWEN._replace(wrapper="qwen3_5_moe", fields={"vision_config": _QWEN_TOWER}),
    "gemma3": Case(
        "gemma3",
        {"vision_config": _TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 16},
        "gemma3.Gemma3Processor",
        {"image_seq_length": 16},
        "Gemma3ImageProcessorPil",
        {"size": {"height": 32, "width": 32}},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
    ),
    "gemma4": _GEMMA4,
    "gemma4 bidirectional": _GEMMA4._replace(
        fields={"vision_config": _GEMMA4_TOWER | {"pooling_kernel_size": 2, "standardize": True}},
        text_fields={"use_bidirectional_attention": "vision"},
    ),
    "mistral3": Case(
        "mistral3",
        {"vision_config": _TOWER | {"image_size": 96, "head_dim": 8}, "spatial_merge_size": 2},
        "pixtral.PixtralProcessor",
        {"patch_size": 4, "spatial_merge_size": 2},
        "PixtralImageProcessorPil",
        {"size": {"longest_edge": 96}, "patch_size": 4},
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "[IMG]",
    ),
}
_TEMPLATE = (
    "{% for message in messages %}{{ '<turn>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}{{ 'IMAGE' }}{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)


def save_vision_model(folder, name, **options):
    case = CASES[name]
    tokenizer = _tokenizer(case)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in case.tokens.items()}
    fields = {name: ids[name] for name in ids if name.startswith(("image_token", "video", "audio", "vision"))}
    if case.wrapper == "gemma4":
        # A random model writes the tokens for video and sound, which transformers would then read as padding.
        fields = {"image_token_id": ids["image_token_id"]}
    if case.wrapper in ("gemma3", "mistral3"):
        fields = {"image_token_index": ids["image_token_id"]}
    fields["text_config"] = fields_of(case.wrapper)["text_config"] | (case.text_fields or {})
    save_case(folder, case.wrapper, **copy.deepcopy(case.fields) | fields | options)
    processor = make_processor(name)
    if "video_processor" in case.processor_settings:
        # These get the older layout, in which the image processor has a file of its own.
        processor.tokenizer.save_pretrained(folder)
        processor.image_processor.save_pretrained(folder)
    else:
        processor.save_pretrained(folder)
    return folder


def make_processor(name, **image_settings):
    """transformers' own, less the parts for video and sound. Those need torchvision and num2words."""
    case = CASES[name]
    family, class_name = case.processor.split(".")
    package = f"transformers.models.{family}"
    if family == "pixtral" and not transformers.utils.is_torchvision_available():
        twin = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules[f"{package}.image_processing_pixtral"] = twin
    module = importlib.import_module(f"{package}.processing_{family}")
    if family == "smolvlm":
        module.num2words = module.num2words or str
    lenient = type(class_name, (getattr(module, class_name),), {"check_argument_for_proper_class": lambda *_: None})
    image_processor = getattr(transformers, case.image_processor)(**copy.deepcopy(case.image_settings) | image_settings)
    tokenizer = _tokenizer(case)
    settings = case.processor_settings | {"chat_template": tokenizer.chat_template}
    return lenient(image_processor=image_processor, tokenizer=tokenizer, **settings)


def _tokenizer(case):
    """A token for each character. Two newlines merge, also across the edge of an image's text."""
    special = ["<pad>", "<turn>", *case.tokens.values()]
    words = [*special, "\n", "\n\n", " ", *string.ascii_letters, *string.digits, *string.punctuation]
    words += [chr(0x4E00 + index) for index in range(VOCABULARY - len(words))]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("\n", "\n")]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special)
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        extra_special_tokens={name: token for name, token in case.tokens.items() if name.endswith("_token")},
        chat_template=_TEMPLATE.replace("IMAGE", case.written),
    )


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    text: str
    # With the special tokens.
    whole_text: str


class Reference:
    def __init__(self, folder, processor):
        self.model, self.processor = load_reference(folder), processor

    def chat(self, messages, count):
        """A message's content is a list of strings and pictures."""
        rendered = [
            {
                "role": role,
                "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts],
            }
            for role, parts in messages
        ]
        text = self.processor.tokenizer.apply_chat_template(rendered, tokenize=False, add_generation_prompt=True)
        return self.complete(
            text, [part for _, parts in messages for part in parts if not isinstance(part, str)], count
        )

    @torch.no_grad()
    def complete(self, text, pictures, count):
        inputs = self.processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt")
        output = self.model.generate(
            **inputs, do_sample=False, max_new_tokens=count, output_logits=True, return_dict_in_generate=True
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = output.sequences[0, len(prompt) :].tolist()
        logprobs = [float(row[0].log_softmax(-1)[token]) for row, token in zip(output.logits, tokens, strict=True)]
        decode = self.processor.tokenizer.decode
        return Answer(prompt, tokens, logprobs, decode(tokens, skip_special_tokens=True), decode(tokens))
