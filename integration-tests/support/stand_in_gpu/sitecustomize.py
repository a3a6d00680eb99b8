"""On PYTHONPATH, this gives the launcher's children a GPU that is played by the CPU, with gloo in place of NCCL."""

import os
import sys

if "prepare" in sys.orig_argv:
    from text_gen import gpus

    gpus.software, gpus.visible = lambda: gpus.Software("2.11.0", "13.0", "13.0"), lambda: None
elif "serve" in sys.orig_argv:
    # The interpreter would take minutes over a real model.
    sys.modules["triton"] = None
    import torch

    from text_gen.backends.torch import device, gpu, stand_in

    gpu.claim, device.CudaDevice = lambda rank: torch.device("cpu"), lambda where: stand_in.StandInDevice()

    if "VOID_CAPTURES" in os.environ:

        def void(*_):
            raise RuntimeError("operation not permitted when stream is capturing")

        stand_in.StandInDevice.capture = void
