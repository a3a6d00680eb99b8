"""Compares what the server reports with transformers, fed the same ids."""

from functools import lru_cache

from checkpoints import reference_logprobs


# Servers with other flags mostly give the same tokens, and a real model takes seconds over them.
@lru_cache(maxsize=8)
def _logprobs(reference, ids):
    return reference_logprobs(reference, list(ids))


def largest_difference(reference, details, tolerance):
    """Over all of a greedy reply's prompt and output logprobs, which must be within `tolerance`."""
    tokens = details["prefill"] + details["tokens"]
    assert tokens[0]["logprob"] is None
    expected = _logprobs(reference, tuple(token["id"] for token in tokens))[:-1]
    differences = [
        abs(token["logprob"] - float(row[token["id"]])) for token, row in zip(tokens[1:], expected, strict=True)
    ]
    assert max(differences) <= tolerance, (
        f"token {differences.index(max(differences)) + 1} is off by {max(differences)}"
    )
    for token, row in zip(details["tokens"], expected[len(details["prefill"]) - 1 :], strict=True):
        assert row.max() - row[token["id"]] <= tolerance, f"{token} is not the likeliest token, nor close to it"
    return max(differences)
