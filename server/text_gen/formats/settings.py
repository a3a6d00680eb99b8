"""Finds a checkpoint's quantization settings, and words the refusals of the readers."""

import json
from dataclasses import replace

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.files import AWQ_CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG
from text_gen.checkpoint.text import read_json_object
from text_gen.checkpoint.wrappers import text_section
from text_gen.errors import Failure

FIELD = "quantization_config"
_OLDER_FIELD = "compression_config"
_TELLING_FIELDS = {"quant_algo": "modelopt", "load_in_8bit": "bitsandbytes", "load_in_4bit": "bitsandbytes"}
OTHER_VERSION = "Give the model that it was quantized from, or a version in a format from docs/quantization.md"


def find(config: Config) -> Config | None:
    """With `quant_method` filled in where it can be known. None if the checkpoint is not quantized."""
    if not config.fields.get(FIELD) and (section := text_section(config)):
        config = config.within(section)
    if config.fields.get(FIELD):
        settings = config.within(FIELD)
        # Some releases leave the method out.
        implied = (method for name, method in _TELLING_FIELDS.items() if name in settings.fields)
        return settings.with_fallbacks(quant_method=next(implied, None))
    older = config.fields.get(_OLDER_FIELD)
    if isinstance(older, dict) and older.get("quant_method") == "compressed-tensors":
        return config.within(_OLDER_FIELD)
    # The tools' older releases keep their settings in a file of their own.
    for name, method in ((MODELOPT_CONFIG, "modelopt"), (GPTQ_CONFIG, "gptq"), (AWQ_CONFIG, "awq")):
        if (path := config.path.with_name(name)).exists():
            settings = Config(path, read_json_object(path))
            settings = settings.within("quantization") if name == MODELOPT_CONFIG else settings
            if any(map(settings.has, ("quant_algo", "kv_cache_quant_algo", "bits", "w_bit"))):
                return settings.with_fallbacks(quant_method=method)
    return None


def require(settings: Config, name: str, *allowed: object) -> None:
    """None among the `allowed` values lets the field be left out."""
    if settings.fields.get(name) not in allowed:
        raise unsupported_setting(settings, name, " or ".join(json.dumps(one) for one in allowed if one is not None))


def choice(settings: Config, name: str, *allowed: str) -> str:
    """Tools write these in either case. The first is the default."""
    if (value := settings.text(name, allowed[0]).lower()) not in allowed:
        raise unsupported_setting(settings, name, " or ".join(map(json.dumps, allowed)))
    return value


def refuse_if_set(settings: Config, *names: str) -> None:
    """For settings that change what the model computes."""
    if name := next((name for name in names if settings.fields.get(name)), None):
        raise unsupported(f"`{settings.section}{name}` is set in {settings.path.name}, and text-gen does not apply it")


def sections(settings: Config, name: str) -> list[Config]:
    """The objects that are the values of an object."""
    outer = settings.within(name)
    return [outer.within(key) for key in outer.fields]


def by_layer(settings: Config, name: str) -> list[Config]:
    """The settings for some layers, with the general ones wherever they say nothing. `-:` marks layers left out."""
    outer = settings.within(name)
    given = (outer.within(key) for key in outer.fields if not key.startswith("-:"))
    return [
        replace(own, fields=settings.fields | {key: value for key, value in own.fields.items() if value is not None})
        for own in given
    ]


def unsupported_setting(settings: Config, name: str, known: str) -> Failure:
    value = json.dumps(settings.fields[name])[:80] if name in settings.fields else "missing"
    return unsupported(
        f"`{settings.section}{name}` is {value} in {settings.path.name}, and text-gen reads only {known}"
    )


def unsupported(why: str) -> Failure:
    return Failure("The model is quantized in a way that cannot be served", why, OTHER_VERSION)


def damaged(tensor: str, fault: str, remedy: str = "Copy or download the model again") -> Failure:
    return Failure("The quantized weights cannot be read", f"`{tensor}` {fault}", remedy)
