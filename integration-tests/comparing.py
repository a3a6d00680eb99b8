"""Compares what the server reports with transformers, fed the same ids."""

from checkpoints import reference_logprobs


def largest_difference(reference, details, tolerance):
    """Over all of a greedy reply's prompt and output logprobs, which must be within `tolerance`."""
    tokens = details["prefill"] + details["tokens"]
    assert tokens[0]["logprob"] is None
    expected = reference_logprobs(reference, [token["id"] for token in tokens])[:-1]
    differences = [
        abs(token["logprob"] - float(row[token["id"]])) for token, row in zip(tokens[1:], expected, strict=True)
    ]
    assert max(differences) <= tolerance, (
        f"token {differences.index(max(differences)) + 1} is off by {max(differences)}"
    )
    for token, row in zip(details["tokens"], expected[len(details["prefill"]) - 1 :], strict=True):
        assert row.max() - row[token["id"]] <= tolerance, f"{token} is not the likeliest token, nor close to it"
    return max(differences)
