"""From a model's folder to a listening shard."""

import gc
import time
from typing import NoReturn

from text_gen import events, numa
from text_gen.backends.loading import Progress
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.generation import GenerationConfig
from text_gen.garbage import seldom_collected
from text_gen.layers.split import Rank
from text_gen.options import ShardOptions
from text_gen.shard import tracing
from text_gen.shard.backend import load_model
from text_gen.shard.service import Service


def serve(options: ShardOptions) -> NoReturn:
    if not options.on_gpu:
        numa.place(Rank(options.rank, options.shards))
    if options.otlp_endpoint:
        tracing.export_to(options.otlp_endpoint, options.otlp_service_name, options.rank)
    config = Config.read(options.folder)
    generation = GenerationConfig.read(config)
    with seldom_collected():
        backend, images, adapters = load_model(config, options, _progress_events())
    # What loading left behind must not count against the cache, nor be searched for during a step.
    gc.collect()
    service = Service(backend, generation, is_driver=options.rank == 0, images=images, adapters=adapters)
    if options.socket:
        events.emit("listening", address=service.listen(options.socket))
    else:
        address, certificate = service.listen_on_tcp(str(options.ip), options.router_certificate)
        events.emit("listening", address=address, certificate=certificate)
    service.wait()


def _progress_events() -> Progress:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last > 0.1:
            last = time.monotonic()
            events.progress("Loading weights", done, total)

    return report
