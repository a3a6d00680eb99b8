"""Keeps a shard that listens on TCP to the router of its own launch."""

import hmac
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc

_KEY = "text-gen-secret"


class Guard(grpc.ServerInterceptor):
    """Decides on a call's headers, so that no message of a stranger is read."""

    def __init__(self, secret: str) -> None:
        if not secret:
            raise ValueError("a shard that listens on TCP needs a secret")
        self._secret = secret.encode()

        def refuse(_: Iterator[Any], context: grpc.ServicerContext) -> NoReturn:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "This shard serves only the router that it was started for")

        # The server's only thread is taken for as long as the router's stream lasts.
        vars(refuse)["experimental_thread_pool"] = ThreadPoolExecutor(1)
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(refuse)

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(_KEY, "")
        is_known = hmac.compare_digest(given.encode(errors="replace"), self._secret)
        return continuation(handler_call_details) if is_known else self._refusal
