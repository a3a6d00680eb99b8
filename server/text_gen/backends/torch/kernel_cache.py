"""Where compiled kernels and the results of autotuning are kept between starts."""

import logging
import os
from functools import cache
from pathlib import Path

from text_gen.scratch import scratch_folder

logger = logging.getLogger(__name__)

_temporary_cache = cache(scratch_folder)


def kernel_cache() -> Path:
    """Triton's folder. It loads libraries from there, so one that forbids that is replaced by a temporary one."""
    home = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"))  # noqa: PTH111
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton/cache")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_usable = os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    except OSError:
        is_usable = False
    if not is_usable and folder != _temporary_cache():
        logger.info("Triton cannot keep its kernels in %s, so every start compiles them; set TRITON_CACHE_DIR", folder)
        os.environ["TRITON_CACHE_DIR"] = str(folder := _temporary_cache())
    return folder
