# make run [BACKEND=cuda|vulkan|metal]    set everything up, then judge whisper-tiny
# make test                               the same set-up, then every check
PYTHON ?= python3
BACKEND ?= cpu

export PATH := $(CURDIR)/.venv/bin:$(PATH)
PIP := .venv/bin/python -m pip install --constraint constraints.txt
C_SOURCES := $(shell find native dumps tests examples -name '*.cpp' -o -name '*.c' -o -name '*.h')
# Test workers share the cores, so none may spin or take them all.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive .venv/bin/pytest
# Small models free and take the same memory all the time. This spares glibc the page faults.
KEEP_FREED := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824

.PHONY: run setup gate test sanitize lint test-slow test-published format clean

run: setup
	.venv/bin/parity run --arch whisper --device $(BACKEND)

# Tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile our source anew.
setup: .venv/.project
	@.venv/bin/python -m compileall -q convert dumps native parity

.venv/.tools: constraints.txt
	@$(PYTHON) -c 'import tomllib' 2>/dev/null || { echo 'error: $(PYTHON) is not Python 3.11 or later. Pass one as PYTHON=...' >&2; exit 2; }
	$(PYTHON) -m venv $$(.venv/bin/python -c 'import tomllib' 2>/dev/null || echo --clear) .venv
	$(PIP) torch scikit-build-core nanobind cmake ninja
	$(PIP) --no-deps openvino nncf  # without their telemetry package
	touch $@

.venv/.ggml-$(BACKEND): .venv/.tools
	rm -f .venv/.ggml-*
	PYTHON=.venv/bin/python scripts/install-ggml $(BACKEND)
	touch $@

.venv/.project: .venv/.ggml-$(BACKEND) pyproject.toml native/CMakeLists.txt $(filter native/%,$(C_SOURCES))
	$(PIP) --no-build-isolation -Cbuild-dir=build/dev -Ccmake.define.ENGINE_WERROR=ON --editable '.[dev]'
	touch $@

test: setup
	$(MAKE) --jobs 2 lint sanitize
	$(KEEP_FREED) $(PYTEST) --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not slow and not published'

sanitize: setup
	scripts/sanitize

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/clang-format --dry-run --Werror $(C_SOURCES)

gate: setup
	scripts/convert-gate-files
	.venv/bin/parity gate

# One worker takes each file whole, so full-size models are loaded one at a time.
test-slow: setup
	$(PYTEST) --numprocesses 2 --dist loadfile -m slow $(TESTS)

test-published: setup
	.venv/bin/pytest -m published -rs

format: setup
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .
	.venv/bin/clang-format -i $(C_SOURCES)

clean:
	rm -rf .venv build
