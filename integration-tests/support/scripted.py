"""A tiny GPT-2 whose weights make it say given texts, so that tests can drive the server through any output format.

Each piece of a script is a token of its own, and their ids rise along the script, above those of all other tokens.
The one attention head finds the highest id so far: the script's cue in the prompt, or the last piece that was said.
The feed-forward layer then looks up what follows it. So neither the prompt's length nor its other text matters.
"""

import json
import re

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models

BITS = 12
BASE = 48
# The residual stream: this token's id and the highest id in binary, the next token as two digits, and a constant.
OWN, HIGHEST, NEXT, ONE, WIDTH = slice(0, BITS), slice(BITS, 2 * BITS), 2 * BITS, 2 * BITS + 2 * BASE, 128
PIECE_LETTERS = 4


def save_scripted(folder, template, scripts, *, special=(), eos="<|im_end|>", context=16384, **tokenizer_config):
    """Writes a model that answers a prompt with `scripts[cue]` and then `eos`, if the prompt holds that cue anywhere.

    A cue is a text such as "#weather", and of several in one prompt the last in `scripts` wins. So a cue in a tool's
    result can select the next turn. `special` are the special tokens, which scripts may hold. Other text takes one
    token for each byte in a prompt, and one for every four letters in a script. Where a grammar bars the next piece,
    the model writes single bytes, closing ones first, until the piece is allowed or it can end.
    """
    special = list(dict.fromkeys([eos, *special]))
    names = [f"<0x{byte:02X}>" for byte in range(256)] + special + list(scripts)
    # (the highest id, the last special token since then or None) -> the next token
    follows = {}
    for cue, script in scripts.items():
        state = (names.index(cue), None)
        for piece in [*_pieces(script, special), eos]:
            assert state not in follows, f"a special token comes twice with no text between, in {script!r}"
            if piece in special:
                follows[state] = names.index(piece)
                state = (state[0], follows[state])
            else:
                follows[state] = len(names)
                names.append(f"{piece}§{len(names)}")
                state = (follows[state], None)
    assert len(names) <= BASE**2, "the scripts are too long"

    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace(Regex(r"§\d+\z"), ""), decoders.ByteFallback()])
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(cue, normalized=False) for cue in scripts])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | tokenizer_config))

    weights = _weights(len(names), follows, context)
    save_file({name: np.ascontiguousarray(w, np.float32) for name, w in weights.items()}, folder / "model.safetensors")
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": len(names),
        "n_positions": context,
        "n_embd": WIDTH,
        "n_head": 1,
        "n_layer": 1,
        "n_inner": len(weights["transformer.h.0.mlp.c_fc.bias"]),
        "activation_function": "relu",
        "scale_attn_weights": False,
        # So large that a norm only scales its input, by 1 / 1024.
        "layer_norm_epsilon": float(2**20),
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": vocabulary[eos],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _pieces(script, special):
    for part in re.split(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})", script):
        yield from [part] if part in special else re.findall(f"(?s).{{1,{PIECE_LETTERS}}}", part)


def _weights(size, follows, context):
    ids = np.arange(size)
    bits = (ids[:, None] >> np.arange(BITS) & 1) * 2 - 1
    digits = np.zeros((size, WIDTH))
    digits[ids, NEXT + ids % BASE] = digits[ids, NEXT + BASE + ids // BASE] = 1

    embedding = np.zeros((size, WIDTH))
    embedding[:, OWN], embedding[:, ONE] = bits, 1
    qkv, output = np.zeros((WIDTH, 3, WIDTH)), np.zeros((WIDTH, WIDTH))
    qkv[ONE, 0, OWN] = 16 * 2 ** np.arange(BITS)
    qkv[OWN, 1, OWN] = qkv[OWN, 2, OWN] = output[OWN, HIGHEST] = np.eye(BITS)

    # A unit for each state. One that also matches a special token takes back what the unit without it says.
    inner = -(-len(follows) // 32) * 32 or 32
    up, thresholds, down = np.zeros((WIDTH, inner)), np.zeros(inner), np.zeros((inner, WIDTH))
    for unit, ((highest, last), token) in enumerate(follows.items()):
        up[HIGHEST, unit], thresholds[unit], down[unit] = bits[highest], 1 - BITS, digits[token]
        if last is not None:
            up[OWN, unit] = bits[last]
            thresholds[unit] -= BITS
            down[unit] -= digits[follows[highest, None]]

    # The scripted token gets 192, the end 128, the bytes from 0 to 96, and all others less.
    head = 512 * digits
    head[:256], head[256:, ONE] = 0, -832
    head[list(b'1]}"'), ONE] = [24, 48, 72, 96]
    head[256], head[256, ONE] = 0, 128

    def centred(rows):
        """The last column keeps the stream's mean at zero, which a norm would subtract."""
        rows[:, -1] = -rows.sum(axis=1)
        return rows

    weights = {
        "wte.weight": centred(embedding),
        "wpe.weight": np.zeros((context, WIDTH)),
        "h.0.attn.c_attn.weight": qkv.reshape(WIDTH, -1),
        "h.0.attn.c_attn.bias": np.zeros(3 * WIDTH),
        "h.0.attn.c_proj.weight": centred(output),
        "h.0.attn.c_proj.bias": np.zeros(WIDTH),
        "h.0.mlp.c_fc.weight": up,
        "h.0.mlp.c_fc.bias": thresholds,
        "h.0.mlp.c_proj.weight": centred(down),
        "h.0.mlp.c_proj.bias": np.zeros(WIDTH),
    }
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        weights |= {f"{norm}.weight": np.full(WIDTH, 1024), f"{norm}.bias": np.zeros(WIDTH)}
    return {f"transformer.{name}": weight for name, weight in weights.items()} | {"lm_head.weight": head}
