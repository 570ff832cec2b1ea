PYTHON ?= python3
JOBS ?= auto
BIN := .venv/bin
INSTALLED := .venv/.installed
EXTRAS_INSTALLED := .venv/.installed-models
# The release the tests were written against. Left open, pip may fetch several GB of CUDA build.
TORCH ?= torch==2.13.0
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive
# The tests are the parallel part; more BLAS threads would only fight them for the cores.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) --dist worksteal
# The tests start hundreds of Python processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-search test-shared test-models test-browser test-rocm test-install lint clean

# Compiles SDXL's attention for an MI300X, then checks a small attention kernel in the simulator.
demo: $(INSTALLED)
	rm -rf build/demo && mkdir -p build/demo
	$(BIN)/layout-compile samples/sdxl_attention.mlir --target=gfx942 -o build/demo/sdxl_attention.vmfb \
		--iree-hal-dump-executable-intermediates-to=build/demo
	@count=$$(cat build/demo/*.rocmasm | grep -c v_mfma) && \
		echo "build/demo/sdxl_attention.vmfb: $$count MFMA instructions in its kernel"
	$(BIN)/layout-run samples/small_attention.mlir --target=gfx942 --check

test: $(INSTALLED)
	$(BIN)/lit -sv test/lit
	$(PYTEST) -m "not shared and not torch and not browser and not rocm and not search"

# A seeded slice of the search for wrong numbers, and the sweeps that would take `make test` past ten minutes.
test-search: $(INSTALLED)
	$(PYTEST) -m search

# The tests against the outside data in ../shared. Without it they would all skip, so that is an error.
test-shared: $(INSTALLED)
	@test -d ../shared || { echo "make test-shared needs the folder ../shared" >&2; exit 1; }
	$(PYTEST) -m "shared and not torch"

# The tests that need PyTorch, transformers or ONNX. They download four small models from Hugging Face.
test-models: $(EXTRAS_INSTALLED)
	$(PYTEST) -m torch

# The tests of layout-explain's page, in Debian's Chromium. That is installed if it is missing.
test-browser: $(INSTALLED)
	command -v chromium >/dev/null || { $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qqy chromium; }
	$(PYTEST) -m browser

# Loads conda-forge's HIP runtime, on a machine without an AMD GPU. It needs micromamba.
test-rocm: $(INSTALLED)
	test -e .venv/rocm/lib/libamdhip64.so || micromamba create -qy -p "$(CURDIR)/.venv/rocm" -c conda-forge hip-runtime-amd
	LAYOUT_TEST_ROCM="$(CURDIR)/.venv/rocm" $(BIN)/pytest -q -m rocm test/attention

# Installs the committed project away from the checkout, from a wheel and from a git URL, and uses it.
test-install:
	PYTHON=$(PYTHON) bash test/install.sh

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy benchmarks

clean:
	rm -rf build dist .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

$(EXTRAS_INSTALLED): $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check '$(TORCH)' --editable '.[dev,models]'
	touch $@
