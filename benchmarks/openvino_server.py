"""OpenVINO GenAI has no server, so this gives its continuous batching the least HTTP that the benchmark needs.

It runs in the peer's environment. One thread takes all waiting requests between steps and writes tokens straight to
the sockets, so the engine never waits for a lock or another thread.

The engine looks in its prefix cache only as a request is added. So a request that begins like one whose prompt is still
being computed is held back until that is done; otherwise each would compute the prefix anew.
"""

import argparse
import http.client
import itertools
import json
import select
import socket
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino
import openvino_genai
from tokenizers import Tokenizer

_BLOCK_TOKENS = 32


@dataclass
class Stream:
    connection: socket.socket
    prompt: list[int]
    config: Any
    handle: Any = None
    completion_tokens: int = 0

    def send(self, event: dict[str, Any]) -> None:
        self.connection.sendall(f"data: {json.dumps(event)}\n\n".encode())


class Server:
    def __init__(self, model: str, tokenizer: str, threads: int) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.dynamic_split_fuse = True
        scheduler.max_num_batched_tokens = 512
        scheduler.cache_size = 2
        # The precision of arithmetic and cache is left to OpenVINO, as its users leave it.
        properties = {"INFERENCE_NUM_THREADS": threads}
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self.tokenizer = Tokenizer.from_file(tokenizer)
        self.ids = itertools.count()
        self.waiting: list[Stream] = []
        self.streams: list[Stream] = []

    def serve(self, listener: socket.socket) -> None:
        while True:
            while select.select([listener], [], [], 0 if self.streams or self.waiting else None)[0]:
                self.read(listener.accept()[0])
            self.waiting = [stream for stream in self.waiting if not self.admit(stream)]
            self.pipeline.step()
            self.streams = [stream for stream in self.streams if self.deliver(stream)]

    def read(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb") as reader:
            reader.readline()
            body = reader.read(int(http.client.parse_headers(reader).get("Content-Length", 0)))
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        if not body:
            connection.close()
            return
        request = json.loads(body)
        ids = self.tokenizer.encode(request["prompt"]).ids
        config = openvino_genai.GenerationConfig(max_new_tokens=request["max_tokens"], ignore_eos=request["ignore_eos"])
        self.waiting.append(Stream(connection, ids, config))

    def admit(self, stream: Stream) -> bool:
        being_computed = [other.prompt[:_BLOCK_TOKENS] for other in self.streams if not other.completion_tokens]
        if stream.prompt[:_BLOCK_TOKENS] in being_computed:
            return False
        prompt = openvino.Tensor(np.array([stream.prompt], dtype=np.int64))
        stream.handle = self.pipeline.add_request(next(self.ids), prompt, stream.config)
        self.streams.append(stream)
        return True

    def deliver(self, stream: Stream) -> bool:
        """Sends a stream's new tokens, and returns whether more will come."""
        while stream.handle.can_read():
            for output in stream.handle.read().values():
                for token in output.generated_ids:
                    stream.completion_tokens += 1
                    stream.send({"choices": [{"index": 0, "text": self.tokenizer.decode([token])}]})
        if stream.handle.get_status() == openvino_genai.GenerationStatus.RUNNING:
            return True
        usage = {"prompt_tokens": len(stream.prompt), "completion_tokens": stream.completion_tokens}
        stream.send({"choices": [], "usage": usage})
        stream.connection.close()
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    server = Server(options.model, options.tokenizer, options.threads)
    server.serve(socket.create_server((options.host, options.port), backlog=128))


if __name__ == "__main__":
    main()
