"""Has transformers make a `tokenizer.json` from an older tokenizer, such as a `tokenizer.model`."""

import json
from pathlib import Path
from typing import Any

from text_gen.checkpoint import files
from text_gen.checkpoint.tokenizer_settings import SETTINGS
from text_gen.errors import Failure

# The families that are trained with BOS in front of every text, and the file that their own tokenizer comes in.
# A Llama with a `vocab.json`, such as SmolLM2, only shares the architecture.
_TRAINED_WITH_BOS = {"opt": "vocab.json"} | dict.fromkeys(
    ("llama", "mistral", "mixtral", "gemma", "gemma2", "gemma3", "gemma3_text", "recurrent_gemma"), "tokenizer.model"
)


def load_with_transformers(folder: Path, *, trust_remote_code: bool) -> Any:
    """AutoTokenizer, with the BOS that it leaves out when there is no file to ask for it."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if (folder / SETTINGS).exists() or (folder / files.TOKENIZER).exists() or not (folder / files.CONFIG).exists():
        return tokenizer
    fields = json.loads((folder / files.CONFIG).read_bytes())
    if (vocabulary := _TRAINED_WITH_BOS.get(fields.get("model_type"))) and (folder / vocabulary).exists():
        defaults = transformers.CONFIG_MAPPING[fields["model_type"]]().get_text_config()
        if (bos := fields.get("bos_token_id", defaults.bos_token_id)) is not None and bos >= 0:
            tokenizer.add_special_tokens({"bos_token": tokenizer.convert_ids_to_tokens(bos)})
            tokenizer.add_bos_token = True
    return tokenizer


def export(model: str, folder: Path, *, trust_remote_code: bool) -> None:
    """`folder` is a copy of the model's files, and gets the result."""
    try:
        tokenizer = load_with_transformers(folder, trust_remote_code=trust_remote_code)
        # Where files are lacking, transformers makes a tokenizer of the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("its vocabulary came out empty")
        tokenizer.backend_tokenizer.save(str(folder / files.TOKENIZER))
        # These may be the defaults of the tokenizer's class, which no file states.
        settings = json.loads((folder / SETTINGS).read_bytes()) if (folder / SETTINGS).exists() else {}
        (folder / SETTINGS).write_text(json.dumps(settings | tokenizer.special_tokens_map))
        (folder / "special_tokens_map.json").write_text(json.dumps(tokenizer.special_tokens_map))
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        remedy = f"Pass --tokenizer-id with a folder or Hub id that has a {files.TOKENIZER}"
        raise Failure(f"transformers cannot convert the tokenizer of {model}", why, remedy) from error
