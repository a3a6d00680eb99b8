"""What a model's configs say about generating: its end tokens, and how it is meant to be sampled."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from text_gen.checkpoint.config import LARGEST_COUNT, Config
from text_gen.checkpoint.files import TOKENIZER
from text_gen.checkpoint.text import read_json_object
from text_gen.checkpoint.wrappers import SECTIONS
from text_gen.errors import Failure

# The shards compute in float32, where a number outside these would become 0 or infinity.
_SMALLEST, _LARGEST = 1e-37, 3e38

# The keys that change what transformers generates and that nothing here applies, each with its neutral value.
UNAPPLIED: dict[str, object] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    # transformers' own default, which older versions wrote into every config.
    "max_length": 20,
    "max_new_tokens": None,
    "max_time": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class SamplingDefaults:
    """The protocol's message of this name. None stands for what the config leaves open."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    min_new_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class GenerationConfig:
    # Of both configs. The router adds the tokenizer's.
    end_ids: tuple[int, ...] = ()
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    # For the log, if the config asks for more than is applied.
    notes: tuple[str, ...] = ()

    @staticmethod
    def read(config: Config) -> "GenerationConfig":
        """As in transformers, the generation keys of `config.json` count only without a `generation_config.json`."""
        path = config.path.with_name("generation_config.json")
        own = [Config(path, read_json_object(path))] if path.exists() else []
        model = [config, *_text_section(config)]
        end_ids = _end_ids(own, model)
        sources = own or model
        return GenerationConfig(end_ids, _sampling_defaults(sources, end_ids), _notes(sources))


def _end_ids(own: list[Config], model: list[Config]) -> tuple[int, ...]:
    """A stale `config.json` may name what is ordinary text to the tokenizer, which would cut answers short."""
    stated, others = ([id_ for source in sources for id_ in source.ids("eos_token_id")] for sources in (own, model))
    if stated and set(others) - set(stated):
        added = _added_token_ids(own[0].path.with_name(TOKENIZER))
        # Otherwise this tokenizer does not set its end tokens apart from text.
        if added.intersection(stated):
            others = [id_ for id_ in others if id_ in added]
    return tuple(dict.fromkeys(stated + others))


def _added_token_ids(tokenizer: Path) -> set[int]:
    # A tokenizer that cannot be read is either not the one in use, or reported by its own check.
    with suppress(Failure, KeyError, TypeError):
        return {token["id"] for token in read_json_object(tokenizer)["added_tokens"]}
    return set()


def _text_section(config: Config) -> list[Config]:
    """Where the config of a model with several parts keeps the one that generates."""
    names = [name for name in ("decoder", "generator", *SECTIONS) if isinstance(config.fields.get(name), dict)]
    return [config.within(name) for name in names[:1]]


def _first_with(sources: list[Config], name: str) -> Config:
    return next((source for source in sources if source.has(name)), sources[0])


def _sampling_defaults(sources: list[Config], end_ids: tuple[int, ...]) -> SamplingDefaults:
    def number(name: str, least: float, most: float, expected: str) -> float | None:
        source = _first_with(sources, name)
        value = source.fields.get(name)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
            raise source.invalid(name, expected)
        return float(value)

    temperature = number("temperature", 0, _LARGEST, "a number that is 0 or more, and below 3e38")
    top_k, top_p = _first_with(sources, "top_k"), number("top_p", 0, 1, "a number from 0 to 1")
    shortest = _first_with(sources, "min_new_tokens")
    # To transformers, null here is the same as no key.
    is_greedy = (source := _first_with(sources, "do_sample")).has("do_sample") and not source.flag("do_sample", True)
    return SamplingDefaults(
        temperature=0.0 if is_greedy else temperature,
        # Configs that were written for vLLM turn it off with -1.
        top_k=max(top_k.count("top_k", least=-1), 0) if top_k.has("top_k") else None,
        # Like 0 in transformers, the smallest share keeps only the likeliest token.
        top_p=None if top_p is None else max(top_p, _SMALLEST),
        min_p=number("min_p", 0, 1, "a number from 0 to 1"),
        typical_p=number("typical_p", _SMALLEST, 1, "a number above 0, and at most 1"),
        repetition_penalty=number("repetition_penalty", _SMALLEST, _LARGEST, "a number above 0, and below 3e38"),
        bad_words=_bad_words(sources, end_ids),
        # transformers has neither, but some publishers write them for other servers.
        frequency_penalty=number("frequency_penalty", -2, 2, "a number from -2 to 2"),
        presence_penalty=number("presence_penalty", -2, 2, "a number from -2 to 2"),
        min_new_tokens=shortest.count("min_new_tokens", least=0) if shortest.has("min_new_tokens") else None,
        stop_strings=_stop_strings(_first_with(sources, "stop_strings")),
    )


def _stop_strings(source: Config) -> tuple[str, ...]:
    given = source.fields["stop_strings"] if source.has("stop_strings") else []
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list) or not all(isinstance(text, str) and text for text in listed):
        raise source.invalid("stop_strings", "a string or a list of strings, none of them empty")
    return tuple(listed)


def _bad_words(sources: list[Config], end_ids: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    source = _first_with(sources, "bad_words_ids")
    listed = source.fields["bad_words_ids"] if source.has("bad_words_ids") else []
    if not isinstance(listed, list) or not all(map(_is_token_sequence, listed)):
        raise source.invalid("bad_words_ids", "a list of lists of token ids, none of them empty")
    # transformers never takes an end token alone for a bad word.
    words = [tuple(word) for word in listed if len(word) > 1 or word[0] not in end_ids]
    suppressed = _first_with(sources, "suppress_tokens").ids("suppress_tokens")
    return (*words, *((token,) for token in suppressed))


def _is_token_sequence(value: object) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(type(id_) is int and 0 <= id_ <= LARGEST_COUNT for id_ in value)
    )


def _notes(sources: list[Config]) -> tuple[str, ...]:
    values = {name: _first_with(sources, name).fields.get(name) for name in UNAPPLIED}
    asked = [
        f"`{name}` ({json.dumps(value)[:40]})" for name, value in values.items() if value not in (None, UNAPPLIED[name])
    ]
    return (f"These settings of {sources[0].path.name} are not applied: {', '.join(asked)}",) if asked else ()
