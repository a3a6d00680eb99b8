"""Prometheus metrics, on the real model."""

from harness import wait_until


def test_requests_are_counted_once_with_their_tokens(server):
    before = server.metrics()
    body = {"prompt": list(range(1000, 1100)), "max_tokens": 5, "ignore_eos": True}
    statuses = [server.client.post("/v1/completions", json=one).status_code for one in [body, body, {**body, "n": 0}]]
    assert (statuses, server.client.post("/generate", json={}).status_code) == ([200, 200, 400], 422)
    change = {name: value - before[name] for name, value in server.metrics().items()}
    expected = {
        "request_count": 4,
        "request_success": 2,
        'request_failure{err="validation"}': 2,
        'request_failure{err="dropped"}': 0,
        "request_input_length_sum": 200,
        "request_max_new_tokens_sum": 10,
        "request_generated_tokens_sum": 10,
        "request_time_to_first_token_duration_count": 2,
        "request_inter_token_duration_count": 8,
        'batch_inference_success{method="prefill"}': 2,
        'batch_inference_success{method="decode"}': 8,
    }
    assert {name: change[name] for name in expected} == expected
    assert 50 <= change["prefix_cache_hit_tokens"] < 100
    assert 0 < change["request_time_to_first_token_duration_sum"] < change["request_duration_sum"]
    assert change['batch_forward_duration_sum{method="decode"}'] > 0


def test_gauges_follow_a_stream_until_its_client_leaves(server):
    dropped = server.metrics()['request_failure{err="dropped"}']
    stream = server.stream(
        "/v1/completions", {"prompt": [1, 2], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    )
    next(stream)
    busy = server.metrics()
    stream.close()
    assert (busy["batch_current_size"], busy["batch_current_max_tokens"], busy["queue_size"]) == (1, 4002, 0)
    assert 0 < busy["kv_cache_usage"] < 1
    assert busy["batch_max_total_tokens"] == server.client.get("/info").json()["max_batch_total_tokens"]
    wait_until(lambda: server.metrics()["kv_cache_usage"] == 0, "the cache to be freed")
    assert server.metrics()['request_failure{err="dropped"}'] == dropped + 1
