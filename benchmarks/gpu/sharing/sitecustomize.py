"""On PYTHONPATH, this lets all shards share the first GPU, so that a host with one can check NCCL and its graphs."""

import os
import sys

if "prepare" in sys.orig_argv:
    from text_gen import gpus

    gpus.visible = lambda: None
elif "serve" in sys.orig_argv:
    # NCCL refuses two ranks on one GPU of a host. Taking them for two hosts, it links them over loopback.
    os.environ["NCCL_HOSTID"] = str(os.getpid())
    from text_gen.backends.torch import gpu
    from text_gen.layers.split import Rank

    claim = gpu.claim
    gpu.claim = lambda rank: claim(Rank())
