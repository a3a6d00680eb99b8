#!/bin/sh
# Builds a wheel of flash-attn into the folder $1, for the torch in the active environment. It needs g++ and Python's
# headers, and installs NVIDIA's compiler from PyPI. FLASH_ATTN_CUDA_ARCHS and MAX_JOBS are passed on.
set -eu

# The compiler's release has to be that of torch's own libraries.
release=$(python -c 'from importlib.metadata import version; print(version("cuda-toolkit"))')
python -m pip install --no-cache-dir "cuda-toolkit[nvcc,cccl,crt,nvvm]==$release" ninja packaging psutil setuptools wheel
CUDA_HOME=$(python -c 'import sysconfig, torch; print(sysconfig.get_path("platlib") + "/nvidia/cu" + torch.version.cuda.split(".")[0])')
# These packages leave out the name that the linker looks for.
ln -sf "$CUDA_HOME"/lib/libcudart.so.* "$CUDA_HOME/lib/libcudart.so"

# Else it looks for a ready wheel on GitHub.
export CUDA_HOME FLASH_ATTENTION_FORCE_BUILD=TRUE
python -m pip wheel --verbose --no-cache-dir --no-deps --no-build-isolation --wheel-dir "$1" 'flash-attn>=2.8,<3'
