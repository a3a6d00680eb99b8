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
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
# The bounds are those of the `flash` extra in pyproject.toml.
python -m pip download --no-cache-dir --no-deps --no-build-isolation --no-binary flash-attn --dest "$source" \
    'flash-attn>=2.8,<2.8.4'
tar --extract --file "$source"/*.tar.gz --directory "$source" --strip-components 1
# flash-attn asks for C++17, but torch's headers need C++20 from 2.14 on.
if python -c 'import sys, torch; sys.exit(torch.__version__ < (2, 14))'; then
    sed -i 's/-std=c++17/-std=c++20/g' "$source/setup.py"
fi
python -m pip wheel --verbose --no-cache-dir --no-deps --no-build-isolation --wheel-dir "$1" "$source"
