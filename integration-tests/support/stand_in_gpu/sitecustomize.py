"""On PYTHONPATH, this gives the launcher's children a GPU that is played by the CPU, with gloo in place of NCCL."""

import os
import sys
from pathlib import Path

if "prepare" in sys.orig_argv:
    from text_gen import gpus

    gpus.software, gpus.visible = lambda: gpus.Software("2.11.0", "13.0", "13.0"), lambda: None
elif "serve" in sys.orig_argv:
    # The interpreter would take minutes over a real model.
    sys.modules["triton"] = None
    import torch

    from text_gen.backends.torch import device, gpu, stand_in

    gpu.claim, device.CudaDevice = lambda rank: torch.device("cpu"), lambda where: stand_in.StandInDevice()

    if "BLOCK_SIZE_FILE" in os.environ:
        from text_gen.backends.torch.attention.sdpa import SdpaAttention

        SdpaAttention.block_size = int(Path(os.environ["BLOCK_SIZE_FILE"]).read_text())

    if "VOID_CAPTURES" in os.environ:

        def void(*_):
            raise RuntimeError("operation not permitted when stream is capturing")

        stand_in.StandInDevice.capture = void
