"""Runs llama.cpp's converter on tiny models: `python convert_to_gguf.py LLAMA_CPP FOLDER...`.

It knows only published tokenizers, so each model gets a made-up vocabulary. A folder gets `f32.gguf`, or `error.txt`.
"""

import json
import logging
import sys
import traceback
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
# The converter needs the `gguf` library of its own commit.
sys.path[:0] = [str(source), str(source / "gguf-py")]

import conversion  # noqa: E402
import gguf  # noqa: E402


def set_vocab(self):
    size, writer = self.hparams["vocab_size"], self.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["ab", *(chr(code) for code in range(33, 32 + size))])
    writer.add_token_merges(["a b"])


logging.disable(logging.WARNING)
for folder in folders:
    try:
        config = conversion.ModelBase.load_hparams(folder, False)
        family = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
        family.no_mtp = not (folder / "has_mtp").exists()
        model = family(folder, gguf.LlamaFileType.ALL_F32, folder / "f32.gguf", eager=True)
        if (folder / "fused").exists():
            model.fuse_qkv = model.fuse_gate_up_exps = True
        # transformers renames some keys as it reads them, and the converter looks for the old names.
        model.hparams = json.loads((folder / "config.json").read_text()) | model.hparams
        inner = getattr(model, "impl", model)
        inner.set_vocab = set_vocab.__get__(inner)
        model.write()
    except Exception:
        (folder / "error.txt").write_text(traceback.format_exc())
