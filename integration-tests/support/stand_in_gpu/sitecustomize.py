"""On PYTHONPATH, this gives the launcher's children a GPU that is played by the CPU, with gloo in place of NCCL."""

import sys

if "prepare" in sys.orig_argv:
    from text_gen import gpus

    gpus.software, gpus.visible = lambda: gpus.Software("2.11.0", "13.0", "13.0"), lambda: None
elif "serve" in sys.orig_argv:
    # The interpreter would take minutes over a real model.
    sys.modules["triton"] = None
    import torch

    from text_gen.backends.cuda import card, stand_in
    from text_gen.backends.devices import gpu

    gpu.claim, card.CudaCard = lambda rank: torch.device("cpu"), lambda where: stand_in.StandInCard()
