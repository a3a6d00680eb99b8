# docker build -t text-gen .
# docker build -t text-gen:cuda --build-arg VARIANT=cuda .

# Debian, with Rust 1.89 or later on PATH. The runtime's C library must be no older than the builder's.
ARG BUILDER_BASE=rust:1-bookworm
ARG RUNTIME_BASE=debian:bookworm-slim

FROM ${BUILDER_BASE} AS builder
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/tools && /opt/tools/bin/pip install --no-cache-dir 'maturin>=1.9.4,<2'
WORKDIR /source
COPY . .
RUN /opt/tools/bin/maturin build --release --locked --strip --out /wheels && rm -r target

FROM ${RUNTIME_BASE} AS base
# cpu or cuda.
ARG VARIANT=cpu
# Where torch comes from. Unset: PyTorch's CPU builds for cpu, and PyPI, whose builds have CUDA, for cuda.
ARG TORCH_INDEX=

# Triton compiles its launchers at run time, against Python's headers.
RUN case "$VARIANT" in \
        cpu) extra= ;; \
        cuda) extra="gcc libc6-dev python3-dev" ;; \
        *) echo "VARIANT is '$VARIANT', but must be cpu or cuda" >&2; exit 1 ;; \
    esac \
    && apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv $extra \
    && rm -r /var/lib/apt/lists/* && python3 -m venv /opt/text-gen
ENV PATH=/opt/text-gen/bin:$PATH

# torch has a layer of its own, which a change to text-gen leaves in the cache.
# 2.11 is a release that flash-attn 2 compiles against unchanged. For newer ones its build script switches to C++20.
RUN if [ "$VARIANT" = cpu ]; then index=https://download.pytorch.org/whl/cpu torch='torch>=2.11'; \
    else index=https://pypi.org/simple torch='torch==2.11.*'; fi \
    && pip install --no-cache-dir --index-url "${TORCH_INDEX:-$index}" "$torch"

FROM base AS flash
ARG VARIANT=cpu
# The compute capabilities to compile flash-attn for, of 80;90;100;120. Empty leaves it out, which saves hours.
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
COPY deploy/build-flash-attn.sh /
RUN mkdir /flash && if [ "$VARIANT" = cuda ] && [ -n "$FLASH_ATTN_CUDA_ARCHS" ]; then \
    apt-get update && apt-get install --yes --no-install-recommends g++ && /build-flash-attn.sh /flash; fi

FROM base
COPY --from=flash /flash /wheels
COPY --from=builder /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl && install --directory --mode 1777 /data
COPY deploy/entrypoint.sh /usr/local/bin/text-gen-entrypoint
COPY deploy/healthcheck.py /usr/local/lib/text-gen-healthcheck.py

# GKE only mounts the driver there, and tells neither the shell nor the loader.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PORT=80 HF_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 80
# A large model may take long to download and load; the first success ends the start period.
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s CMD ["python", "-I", "/usr/local/lib/text-gen-healthcheck.py"]
ENTRYPOINT ["text-gen-entrypoint"]
