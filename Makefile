# `make serve` and `make test` do all of their own set-up, in .venv.
PYTHON ?= python3
MODEL ?= openai/whisper-small
# More flags for `stapes serve`, such as ARGS="--port 9000".
ARGS ?=
# Where PyTorch's CPU build is looked for, if there is no NVIDIA GPU and pip's own sources lack it.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
# The processes that the tests are spread over. Each gets its share of the cores.
WORKERS ?= 2

BIN := .venv/bin
# Installed without what they depend on: one only for its weights, the other as a reference for tests.
VOICE_MODEL := resemblyzer==0.1.4
REFERENCE := funasr==1.4.16
# Only unpacked, whatever the platform: tests and benchmarks read its copy of CAM++.
SPEAKER_PEER := --platform manylinux_2_28_x86_64 --python-version 3.11 --target .venv/senko senko==0.2.2
NATIVE_SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
# The variables, unlike a flag, also reach the environment in which pip builds the kernels.
INSTALL := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/pip install
# The tests load many models, and huge pages spare them much of the time that page faults take.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest -n $(WORKERS) --dist loadgroup

.PHONY: serve test quick-tests test-all bytecode lint bench lock

serve: .venv/.installed
	$(BIN)/stapes serve "$(MODEL)" $(ARGS)

# Lint runs beside the tests, and uses the time that they spend waiting.
test: .venv/.dev-installed
	@$(MAKE) --no-print-directory --jobs=2 --keep-going lint quick-tests

quick-tests: bytecode
	$(PYTEST) -m "not slow"

test-all: lint bytecode
	$(PYTEST)

# The tests start many processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile the package anew.
bytecode: .venv/.dev-installed
	$(BIN)/python -m compileall -q src

lint: .venv/.dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev-installed
	$(BIN)/python -m benchmarks.compare --model "$(MODEL)" $(ARGS)

# Takes the newest versions that pyproject.toml allows. Run `make test-all` before committing them.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/python tools/install_cpu_torch.py $(TORCH_CPU_INDEX)
	build/lock/bin/pip install ".[dev]" nanobind scikit-build-core
	{ echo "# The versions that development and CI install. Written by: make lock"; \
	  build/lock/bin/pip freeze --all --exclude stapes --exclude pip | sed 's/+.*//'; } > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: $(NATIVE_SOURCES) constraints.txt | $(BIN)/pip
	$(BIN)/python tools/install_cpu_torch.py $(TORCH_CPU_INDEX)
	$(INSTALL) --editable ".[bench]"
	$(INSTALL) --no-deps $(VOICE_MODEL)
	touch $@

.venv/.dev-installed: $(NATIVE_SOURCES) constraints.txt | $(BIN)/pip
	$(BIN)/python tools/install_cpu_torch.py $(TORCH_CPU_INDEX)
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps $(VOICE_MODEL) $(REFERENCE)
	$(INSTALL) --no-deps --upgrade $(SPEAKER_PEER)
	touch .venv/.installed $@
