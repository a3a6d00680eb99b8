# `make run` installs text-gen into .venv and serves a small model. `make help` lists the rest.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
# Which PyTorch to install: pypi has CUDA, cpu comes from PyTorch's own index, and none serves only native families on a CPU.
TORCH ?= pypi
WHEELS ?= dist
FUZZ_SECONDS ?= 180
TEST_WORKERS ?= 2
NEWEST_PYTHON ?= 3.15
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$python && break; done)

BIN := .venv/bin
# Recipes run as if .venv were activated. The last entry finds a rustup that was installed a minute ago.
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH):$(HOME)/.cargo/bin

DEVELOP := $(BIN)/maturin develop --release --locked --uv
WITHOUT_TORCH := .venv/without-torch.txt
ifeq ($(TORCH),cpu)
export UV_TORCH_BACKEND := cpu
else ifeq ($(TORCH),none)
LEAVE_OUT := UV_EXCLUDE=$(WITHOUT_TORCH)
else ifneq ($(TORCH),pypi)
$(error TORCH is "$(TORCH)", but must be pypi, cpu or none)
endif
# Large packages that a native model on a CPU does not import.
LATER := torch|torchgen|functorch|transformers|accelerate|triton|sympy|mpmath|networkx|nvidia|cuda|pip|setuptools|pygments

# Folders are listed too, so that removing a file counts as a change.
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find control launcher proto router server/kernels server/native \
	-path router/fuzz -prune -o -print)
# It asks for huggingface-hub 0.x, but takes one function from it that is still there. The dev group has its other needs.
TGI_CLIENT := text-generation==0.7.0
EVALUATION := integration-tests/clients/evaluation/.venv
FORMAT_TOOLS := .venv/format-tools
AGENTS := integration-tests/clients/agents/.venv
# Empty: `make test-agents` runs no real model.
AGENT_MODEL ?= HuggingFaceTB/SmolLM3-3B
AGENT_TESTS := $(addprefix integration-tests/,clients/agents_check.py api/test_api_agents_accidents.py \
	$(if $(AGENT_MODEL),clients/real_agent_check.py))
FUZZ_CASES ?= 300
GPU_TESTS := server/tests/test_cuda_*.py $(addprefix server/tests/test_,experts.py sampling.py scan.py)
tests_named = $(wildcard server/tests/test_$(1)*.py integration-tests/*/test_$(1)*.py)
KIT ?= dist/gpu-kit
# The Python of the host that is to run the kit.
KIT_PYTHON ?= 3.12
STUBS := .venv/stubs
# Writes text_gen/proto/ into the folder $(1).
protoc = $(STUBS)/bin/python -m grpc_tools.protoc --proto_path=text_gen/proto=proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) text_gen/proto/shard.proto

.PHONY: help install run lint format stubs test bench test-cuda-offline test-chart test-install test-docker test-evaluation test-rounding
.PHONY: test-models test-families test-arm test-avx512 test-cluster test-playground bench-router test-oldest test-newest soak fuzz fuzz-parsers cargo
.PHONY: test-agents test-templates test-formats test-gguf test-gpu gpu-kit test-gpu-kit test-adapters test-images
.PHONY: wheel test-batch test-monitoring test-docs
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' Makefile

install: .venv/.installed .venv/.dependencies ## Build text-gen and install it into .venv, with the tools for its tests

# zig links against an old C library, whichever one this machine has. PyTorch's wheels need 2.28 too.
wheel: .venv/.tools ## Build a manylinux wheel in WHEELS, which installs with no Rust or C compiler
	uv pip install --quiet --group wheel
	$(BIN)/maturin build --release --locked --strip --zig --compatibility manylinux_2_28 --out "$(WHEELS)"

run: .venv/.installed ## Install just what it takes, and serve MODEL; ARGS passes flags, as in ARGS="--num-shard 2"
	exec $(BIN)/text-gen-launcher --model-id "$(MODEL)" $(ARGS)

# With --release, the install reuses the build scripts and macros that clippy compiles.
# The fuzz targets are checked with the workspace's profiles, to reuse its work, and without building libFuzzer.
lint: .venv/.dependencies $(STUBS)/.installed ## Check formatting, lints, types, and that the gRPC stubs are current
	$(call protoc,$(STUBS))
	@diff --recursive --brief --exclude='__*' $(STUBS)/text_gen/proto server/text_gen/proto || \
		{ echo "The gRPC stubs do not match proto/shard.proto. Run make stubs" >&2; exit 1; }
	cargo fmt --all --check
	rustfmt --edition 2024 --check router/fuzz/src/*.rs
	PYO3_PYTHON="$(VIRTUAL_ENV)/bin/python" cargo clippy --workspace --release --all-targets --locked -- -D warnings
	cp Cargo.lock router/fuzz/
	sed -n '/^\[profile/,$$p' Cargo.toml > target/profiles.toml
	CUSTOM_LIBFUZZER_PATH=target/libunused.a cargo clippy --release --config profile.release.opt-level=3 --config target/profiles.toml \
		--manifest-path router/fuzz/Cargo.toml --target-dir target -- -D warnings
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: .venv/.dependencies ## Format the Rust and the Python
	cargo fmt --all
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

stubs: $(STUBS)/.installed ## Generate the Python gRPC stubs from proto/shard.proto
	$(call protoc,server)

# Stubs refuse to load on a grpcio or protobuf older than their generator's, so the oldest one makes them.
# It has no wheels for later Pythons.
$(STUBS)/.installed: pyproject.toml | .venv/.dependencies
	uv venv --quiet --clear --python '>=3.11,<3.14' $(STUBS)
	uv pip install --quiet --python $(STUBS) --resolution lowest-direct --group stubs
	@touch $@

# With --release and --workspace, cargo picks the profile and the features that the install did, and reuses its work.
test: install ## Run the Rust, Python and integration tests; ARGS goes to pytest
	cargo test --workspace --release --locked
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist loadfile $(ARGS)

bench: install ## Compare speed with other servers; ARGS=--help lists the options
	$(BIN)/python -m benchmarks $(ARGS)

bench-router: cargo ## Measure the router against simulated shards; ARGS names parts
	cargo bench --workspace --locked --bench scale -- $(ARGS)

test-cuda-offline: install ## Run all checks of the CUDA back end that need no GPU; `make test` runs the quick ones
	$(BIN)/pytest -m "" $(GPU_TESTS) server/tests/test_quantize.py server/tests/test_hybrids.py server/tests/test_service.py \
		integration-tests/models/test_cuda.py $(ARGS)

test-gpu: install ## Run the tests of the CUDA back end on a real GPU; ARGS="--candidate 1" takes other tile sizes
	$(BIN)/pytest -m "" --gpu --numprocesses $(TEST_WORKERS) $(GPU_TESTS) $(ARGS)

# A host that has torch and transformers has the other dependencies, or needs none of them for the kit.
gpu-kit: install ## Pack into KIT all that checks and times the server on a GPU host with no network and no Rust
	rm -rf "$(KIT)" && mkdir -p "$(KIT)"
	tar --create --exclude=__pycache__ --exclude=.peers --exclude='*.so' benchmarks -C server text_gen | tar --extract -C "$(KIT)"
	strip -o "$(KIT)/text_gen/_native.abi3.so" server/text_gen/_native.abi3.so
	uv pip install --quiet --target "$(KIT)" --python-version $(KIT_PYTHON) --no-deps --only-binary :all: \
		greenlet ml-dtypes psutil python-rapidjson
	mv "$(KIT)/benchmarks/gpu/run" "$(KIT)"

test-gpu-kit: install ## Pack the kit, and run all of it outside the checkout with the CPU standing in
	$(BIN)/pytest -s integration-tests/deployment/gpu_kit_check.py $(ARGS)

test-models: install ## Serve every type that transformers knows at a tiny size; CONFIGS adds a folder of configs
	PYTHONPATH=server/tests $(BIN)/python -m sweep --results .venv/test-models.json \
		$(if $(CONFIGS),--configs "$(CONFIGS)") $(ARGS)

test-templates: install ## Check prompts and tool calls for each .jinja file in the folder TEMPLATES, and all formats and schemas
	@test -d "$(TEMPLATES)" || { echo "Name a folder of chat templates, as in TEMPLATES=my-templates" >&2; exit 1; }
	TEMPLATES="$(abspath $(TEMPLATES))" cargo test --workspace --release --locked --lib folder_of_templates -- --ignored --nocapture
	TEMPLATES="$(abspath $(TEMPLATES))" $(BIN)/pytest -m "" -s integration-tests/chat/templates_check.py \
		integration-tests/chat/test_schemas.py integration-tests/chat/test_formats.py $(ARGS)

test-rounding: install ## Hold the CPU's default rounding to its bounds on eight real models, which it downloads
	$(BIN)/pytest -m "" -s integration-tests/models/test_rounding.py $(ARGS)

test-formats: install $(FORMAT_TOOLS)/.installed ## Test every quantized safetensors format, also on files from its own tools
	PYTHONPATH=$(FORMAT_TOOLS) $(BIN)/pytest -m "" server/tests/format_tools_check.py server/tests/test_compressed_tensors.py \
		server/tests/test_fp8_checkpoints.py server/tests/test_quantized_checkpoints.py integration-tests/models/test_verify.py $(ARGS)

# Without their dependencies, so that they use the torch and the transformers that the other tests do.
$(FORMAT_TOOLS)/.installed: pyproject.toml | .venv/.dependencies
	uv pip install --quiet --target $(FORMAT_TOOLS) --no-deps --group formats
	@touch $@

test-families: install ## Run every test on every native family; `make test` runs one on most of them
	$(BIN)/pytest -m "" --numprocesses $(TEST_WORKERS) server/tests/test_famil*.py server/tests/test_config_keys.py \
		server/tests/test_wrappers.py server/tests/test_mtp.py server/tests/test_draft_model.py \
		integration-tests/models/test_hybrid.py \
		integration-tests/models/test_drafting.py server/tests/test_quantize.py integration-tests/models/test_models.py \
		integration-tests/models/test_verify.py $(ARGS)

test-adapters: install ## Run every test of LoRA adapters against peft, on every family and on a real model
	$(BIN)/pytest -m "" --numprocesses $(TEST_WORKERS) --dist loadfile $(call tests_named,adapter) $(ARGS)

test-images: install ## Run every test of images against transformers, on every family and on a real model
	$(BIN)/pytest -m "" --numprocesses $(TEST_WORKERS) --dist loadfile $(call tests_named,image) $(ARGS)

test-gguf: install ## Serve GGUF files that llama.cpp's tools wrote; builds those unless LLAMA_CPP and LLAMA_BIN name them
	$(BIN)/pytest -m "" server/tests/test_gguf*.py server/tests/gguf_check.py integration-tests/models/test_gguf_server.py $(ARGS)

test-arm: cargo ## Test the NEON kernels under qemu-user; needs gcc-aarch64-linux-gnu and Rust's aarch64 target
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
	cargo test --release --locked -p text-gen-kernels --lib --target aarch64-unknown-linux-gnu

test-avx512: cargo ## Test the AVX-512 kernels under Bochs; needs bochs-term, isolinux, xorriso, cpio, busybox-static and LINUX_IMAGE
	@test -f "$(LINUX_IMAGE)" || { echo "Name a Linux kernel to boot, as in LINUX_IMAGE=/vmlinuz" >&2; exit 1; }
	LINUX_IMAGE="$(abspath $(LINUX_IMAGE))" CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$(CURDIR)/server/kernels/run-in-bochs" \
	cargo test --release --locked -p text-gen-kernels --lib

test-install: .venv/.dependencies ## Install from the wheel, also without torch, an sdist and git into new environments, and serve from each
	$(BIN)/pytest integration-tests/deployment/install_check.py $(ARGS)

test-oldest: install ## Run the Python tests on Python 3.11, with the oldest dependencies that pyproject.toml admits
	$(call test_in,.venv/oldest,3.11,lowest-direct)

test-newest: install ## Run them on NEWEST_PYTHON, with the newest
	$(call test_in,.venv/newest,$(NEWEST_PYTHON),highest)

# One wheel serves every Python. The test tools have no lower bounds, so they come second and may not move the rest.
# The router's spans are checked against the names in OpenTelemetry's conventions, of which an old SDK pins an old list.
define test_in
uv venv --quiet --clear --python $(2) $(1)
$(BIN)/maturin build --release --locked --out $(1)
uv pip install --python $(1) --compile-bytecode --only-binary :all: --resolution $(3) --requirements pyproject.toml $(1)/*.whl
uv pip freeze --python $(1) | grep == > $(1)/versions.txt
uv pip install --python $(1) --constraints $(1)/versions.txt --group dev
uv pip install --python $(1) --no-deps --upgrade $(TGI_CLIENT) opentelemetry-semantic-conventions
$(1)/bin/pytest --numprocesses $(TEST_WORKERS) --dist loadfile $(ARGS)
endef

test-docker: install ## Build the image and serve from it; without an image registry this needs mmdebstrap
	$(BIN)/pytest integration-tests/deployment/docker_check.py $(ARGS)

test-evaluation: install $(EVALUATION)/.installed ## Run lm-eval and guidellm against the server
	$(BIN)/pytest integration-tests/clients/evaluation_check.py $(ARGS)

fuzz: install ## Send the server many requests made from its OpenAPI document; FUZZ_SEED picks others
	FUZZ_CASES=$(FUZZ_CASES) $(BIN)/pytest -s integration-tests/api/test_openapi.py -k generated $(ARGS)

$(EVALUATION)/.installed: | .venv/.dependencies
	uv venv --quiet --allow-existing --python $(BIN)/python $(EVALUATION)
	uv pip install --python $(EVALUATION)/bin/python 'lm-eval[api,hf]==0.4.*' 'guidellm==0.8.*'
	@touch $@

# The agents have no way out, so the model is fetched first.
test-agents: install $(AGENTS)/.installed ## Run agent frameworks, Codex, Claude Code and AGENT_MODEL; needs unshare and ip
	$(BIN)/pytest -m thorough integration-tests/reliability/test_large_requests.py
	$(if $(AGENT_MODEL),$(BIN)/text-gen-server download-weights "$(AGENT_MODEL)")
	AGENT_MODEL="$(AGENT_MODEL)" HF_HUB_OFFLINE=1 unshare --map-root-user --net \
		sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/pytest -m "" -s $(AGENT_TESTS) $(ARGS)

$(AGENTS)/.installed: | .venv/.dependencies
	uv venv --quiet --allow-existing --python $(BIN)/python $(AGENTS)
	uv pip install --python $(AGENTS)/bin/python 'openai-agents==0.30.*' 'pydantic-ai-slim[openai,anthropic]==2.85.*' \
		'langchain[openai,anthropic]==1.7.*' 'claude-agent-sdk==0.2.*' 'openai-codex-cli-bin==0.173.*'
	@touch $@

test-monitoring: install ## Try the dashboard's queries and the alerts on a server under load; needs prometheus
	$(BIN)/pytest integration-tests/deployment/monitoring_check.py $(ARGS)

test-chart: install ## Validate and upgrade the Helm chart; needs helm, kubectl, etcd and the programs of Kubernetes' control plane
	$(BIN)/pytest integration-tests/deployment/chart_check.py $(ARGS)

# The hosts have no way out, so the model is fetched first.
test-cluster: install ## Serve from a Ray cluster in network namespaces, and lose hosts; needs unshare, nsenter and ip
	uv pip install --quiet --requirements pyproject.toml --extra ray
	$(BIN)/text-gen-server download-weights HuggingFaceTB/SmolLM2-135M-Instruct
	HF_HUB_OFFLINE=1 unshare --map-root-user --net \
		$(BIN)/pytest -s integration-tests/deployment/cluster_check.py $(ARGS)

test-playground: install ## Drive the playground in a browser; needs chromium
	uv pip install --quiet playwright
	$(BIN)/pytest integration-tests/clients/playground_check.py $(ARGS)

test-batch: install ## Run every test of run-batch, also those that kill it and its server
	$(BIN)/pytest -m "" server/tests/test_batch_job.py integration-tests/batch $(ARGS)

test-docs: install ## Run the commands of the README, the manual and the guides as they are written; needs curl and jq
	$(BIN)/pytest -m "" integration-tests/docs $(ARGS)

soak: install ## Run 10 minutes of mixed traffic while shards are killed, and then 1,280 connections
	$(BIN)/pytest -s integration-tests/reliability/soak_check.py $(ARGS)

# The parsers are safe Rust, so they need no sanitizer, and with none the stable toolchain will do.
fuzz-parsers: cargo ## Fuzz each of the router's parsers for FUZZ_SECONDS; needs `cargo install cargo-fuzz`
	cp Cargo.lock router/fuzz/
	cd router && for target in $$(cargo fuzz list); do cargo fuzz run --sanitizer none --codegen-units 16 $$target \
		-- -max_total_time=$(FUZZ_SECONDS) -max_len=300 -len_control=0 || exit; done

cargo:
	@command -v cargo >/dev/null || { echo "text-gen needs Rust's cargo to build. Get it from https://rustup.rs" >&2; exit 1; }
	@command -v cc >/dev/null || { echo "text-gen needs a C compiler, cc, to build. Install gcc or clang" >&2; exit 1; }

.venv/pyvenv.cfg: | cargo
	@"$(PYTHON)" -c '$(NEW_ENOUGH)' 2>/dev/null || \
		{ echo "text-gen needs Python 3.11 or later. Install it, or name it with PYTHON=..." >&2; exit 1; }
	if command -v uv >/dev/null; then uv venv --quiet --python "$(PYTHON)" .venv; \
	else "$(PYTHON)" -m venv .venv || { rm -f $@; exit 1; }; fi

.venv/.tools: pyproject.toml .venv/pyvenv.cfg | cargo
	@command -v uv >/dev/null || $(BIN)/python -m pip install --quiet uv
	uv pip install --quiet --group build
	@echo torch > $(WITHOUT_TORCH)
	@touch $@

# Unlike pip, uv leaves bytecode to the first import, and so to every start where Python may not write it.
# Some packages ship files for later Pythons, which do not compile.
compile_bytecode = $(BIN)/python -m compileall -qq -j 0 $(1) .venv/lib/*/site-packages || true

.venv/.dependencies: .venv/.tools
	uv pip install --requirements pyproject.toml --group dev
	uv pip install --no-deps $(TGI_CLIENT)
	$(call compile_bytecode)
	@touch $@

# The install is editable, so a change to the Python needs nothing. The pipe only makes the download and the bytecode run beside
# the build, in the time that it leaves. The next line fails if the download has, and names a group so as not to get the dev group.
.venv/.installed: .venv/.tools $(RUST_SOURCES) | cargo
	{ $(LEAVE_OUT) nice -n 19 uv pip install --requirements pyproject.toml && \
		nice -n 19 $(call compile_bytecode,-x '/site-packages/($(LATER))/|/tests/' server/text_gen); } | $(DEVELOP) --skip-install
	$(LEAVE_OUT) $(DEVELOP) --group build
	@touch $@
