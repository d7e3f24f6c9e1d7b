# Every target but gpu-check sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq --yes --no-install-recommends
# Idle OpenMP threads would spin on the cores that the other worker needs.
PYTEST := OMP_WAIT_POLICY=passive PYUTILS_BACKEND=native $(BIN)/python -m pytest -n 2 --dist loadgroup
SOURCES := $(shell find csrc tools -type f ! -name '*.pyc') CMakeLists.txt setup.py pyproject.toml

.PHONY: demo test test-quick test-avx2 test-arm lint reference bench publish install-check sweep \
	cuda-counts wheel gpu-check clean
.PRECIOUS: $(VENV)/.extra-%

# With no GPU, the demo would wait minutes for a CUDA library that it cannot use.
demo: $(VENV)/$(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),.built,.built-for-cpu)
	$(BIN)/python examples/demo.py $(ARGS)
	$(BIN)/python -m pyutils run examples/demo.py $(ARGS)

test: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) -q -m "not (slow or compiles or lower_isa or fallback)" \
		$(addprefix tests/,loss ema meters) $(ARGS)

# torch rounds differently with AVX-512. Where it uses AVX2 anyway, `make test` has covered this.
test-avx2: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python -c "import torch; exit(torch.backends.cpu.get_cpu_capability() == 'AVX512')" || \
		ATEN_CPU_CAPABILITY=avx2 $(PYTEST) -q -m "not (slow or compiles or lower_isa)" \
		tests/loss tests/ema tests/meters tests/release $(ARGS)

test-arm: $(VENV)/.built $(VENV)/.extra-test
	command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 || \
		{ $(APT) update && $(APT) install g++-aarch64-linux-gnu qemu-user; }
	$(BIN)/python -m pytest -q --arm tests/arm $(ARGS)

reference: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python tools/reference.py

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	git ls-files '*.h' '*.cpp' '*.cu' '*.cuh' | xargs $(BIN)/clang-format --dry-run -Werror

bench: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python -m benchmarks

publish: $(VENV)/.extra-chart
	$(BIN)/python -m benchmarks.publish

install-check: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python tools/install_check.py $(ARGS)

sweep: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python -m tests.integrations.sweep $(ARGS)

cuda-counts: $(VENV)/.built
	$(BIN)/python tools/count_instructions.py

wheel: $(VENV)/.extra-wheel
	$(BIN)/python tools/build_wheel.py

gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info pyutils/*.so pyutils/_build.json

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch and the build tools into $(VENV)"
	$(INSTALL) "$(TORCH)" numpy "setuptools>=77" "pybind11>=3.0" cmake ninja
	touch $@

$(VENV)/.built: $(SOURCES) | $(VENV)/.created
	@echo "Building pyutils: about two minutes, and several more for the CUDA kernels"
	$(INSTALL) --no-build-isolation --editable .
	touch $@ $(VENV)/.built-for-cpu

$(VENV)/.built-for-cpu: $(SOURCES) | $(VENV)/.created
	@echo "Building pyutils for the CPU: about two minutes"
	rm -f $(VENV)/.built
	PYUTILS_CUDA=$${PYUTILS_CUDA:-off} $(INSTALL) --no-build-isolation --editable .
	touch $@

# The build folder is kept, so installing an extra compiles nothing again. Naming torch stops the
# newest torchvision from replacing it.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(INSTALL) --no-build-isolation --editable ".[$*]" "$(TORCH)"
	touch $@
