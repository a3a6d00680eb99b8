"""What a native model's KV cache takes on a CPU. The check and the back end both go by this."""

# The kernels pad a head's values to a multiple of this.
VALUE_PANEL = 32


def cpu_cache_dtype(asked: str | None) -> str:
    """float32, unless `--dtype` asks for 16 bits. Those are float16, which rounds eight times less than bfloat16.

    Rounding a key moves a score in proportion to the score's size, and softmax sees the whole of that. Pythia's scores
    pass 100,000, so float16 moves its logprobs by more than 1. No property of the weights or probe prompt sets safe
    models apart: the error depends on the prompt, and rounding the values alone moves GPT-2's logprobs by 0.05.
    """
    return "float16" if asked in ("float16", "bfloat16") else "float32"
