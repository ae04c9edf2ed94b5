# Every target makes the virtual environment that it needs.
PYTHON ?= python3
# Packages are installed without bytecode, and what is imported gets it then.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(CURDIR)/.venv/bin
NATIVE := $(shell find src -type f)
BUILD_INPUTS := $(NATIVE) setup.py pyproject.toml
PACKAGE := $(BUILD_INPUTS) $(shell find mkldnn_bn -name '*.py')
# The tests of splits run no kernel, and the odd cases spend their time in float64.
KERNEL_TESTS := tests/norm/test_kernels.py tests/norm/test_layout.py tests/norm/test_strides.py \
  tests/norm/test_family.py $(filter-out %/test_splits.py %/test_odd_cases.py %/test_routing.py,$(wildcard tests/stages/test_*.py)) \
  tests/fusion/test_runs.py tests/modes/test_dropout.py tests/memory/test_arena_properties.py tests/sanitizer
# These try our C++, our launcher or our examples, and not how we meet torch, so one torch is enough
# for them. For the same reason the oldest torch gets one build of the kernels.
OWN_TESTS := $(addprefix tests/,norm/test_accuracy.py norm/test_engines.py norm/test_kernels.py \
  norm/test_threads.py stages/test_splits.py stages/test_geometries.py stages/test_locality.py \
  stages/test_winograd.py stages/test_depthwise.py stages/test_exactness.py \
  stages/test_odd_cases.py stages/test_routing.py stages/test_pooling.py memory/test_arena_bound.py \
  memory/test_arena_properties.py tools/test_run.py tools/test_command_line.py tools/test_docs.py \
  tools/test_training.py)
# Whole steps are recorded apart for each instruction set.
ISA = $(BIN)/python -c 'from mkldnn_bn._native import library; print(library.isa())'
# The release that whole steps are timed beside: 0.2.0.
RELEASED := c3dc694
# Two processes share the cores, so a thread that waits must give up its own.
PYTEST_ARGS ?= -n 2 --dist worksteal
test test-oldest: export OMP_WAIT_POLICY = passive

.PHONY: demo test test-odd test-slow test-oldest test-ecosystem test-install sanitize lint format wheel bench clean

demo: .venv-demo/package
	.venv-demo/bin/python examples/demo.py

test: .venv/package
	MKLDNN_BN_PORTABLE16=1 $(BIN)/pytest $(PYTEST_ARGS)

test-odd: export OMP_WAIT_POLICY = passive
test-odd: .venv/package
	printf '0\n1\n' | xargs -P 2 -I FIRST $(BIN)/python tests/support/odd_cases.py FIRST 20000 2

test-slow: .venv/package
	$(BIN)/pytest -m slow

test-oldest: .venv-oldest/requirements .venv/package
	PYTHONPATH=$(CURDIR) .venv-oldest/bin/pytest $(PYTEST_ARGS) $(addprefix --ignore=,$(OWN_TESTS)) \
	  -k "not (portable16 or baseline or avx512)"

test-ecosystem: .venv-ecosystem/package
	.venv-ecosystem/bin/pytest tests/ecosystem

test-install: dist/built
	PYTHON=$(PYTHON) bash .ci/test-install

# The interpreter is not instrumented, so the runtime is preloaded and its leaks are not ours.
# Compiled and exported models spend their time in tracing, and then make the same calls.
sanitize: .venv/requirements
	rm -rf build/sanitize
	MKLDNN_BN_SANITIZE=1 MKLDNN_BN_THIS_CPU=1 \
	  $(BIN)/python setup.py -q build -b build/sanitize --build-lib build/sanitize/lib
	readelf -d build/sanitize/lib/mkldnn_bn/_C*.so | grep -q libasan
	cd build/sanitize/lib && ASAN_OPTIONS=detect_leaks=0:malloc_context_size=4:quarantine_size_mb=64 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(BIN)/python -m pytest --capture=sys -k "not (compiled or exported)" $(abspath $(KERNEL_TESTS))

lint: .venv/requirements
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	BIN=$(BIN) bash .ci/clang-tidy

format: .venv/requirements
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

wheel: dist/built

build/released: | .venv/requirements
	$(BIN)/pip install -q --no-deps --target $@ git+file://$(CURDIR)@$(RELEASED)

bench: .venv/package .venv-ecosystem/package build/released
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/enabled.py > benchmarks/results/enabled.md
	$(BIN)/python benchmarks/variants.py > benchmarks/results/variants.md
	$(BIN)/python benchmarks/random_ops.py > benchmarks/results/random_ops.md
	$(BIN)/python benchmarks/accuracy.py > benchmarks/results/accuracy.md
	$(BIN)/python benchmarks/convolution_accuracy.py > benchmarks/results/convolution_accuracy.md
	$(BIN)/python benchmarks/convergence.py > benchmarks/results/convergence.md
	$(BIN)/torchrun --nproc-per-node=2 benchmarks/synchronised.py > benchmarks/results/synchronised.md
	$(BIN)/python benchmarks/locality.py > benchmarks/results/locality.md
	$(BIN)/python benchmarks/convolutions.py > benchmarks/results/convolutions.md
	.venv-ecosystem/bin/python benchmarks/models.py --json benchmarks/results/models_$$($(ISA)).json
	.venv-ecosystem/bin/python benchmarks/many_threads.py > benchmarks/results/many_threads.md
	.venv-ecosystem/bin/python benchmarks/verified.py --batch 4 > /dev/null
	$(BIN)/python benchmarks/update_docs.py

clean:
	rm -rf .venv .venv-* build dist *.egg-info mkldnn_bn/lib mkldnn_bn/*.so

.venv/requirements: requirements/dev.txt requirements/demo.txt requirements/test.txt
.venv-demo/requirements: requirements/demo.txt
.venv-ecosystem/requirements: requirements/ecosystem.txt
.venv-oldest/requirements: requirements/oldest.txt requirements/test.txt
.venv/requirements .venv-demo/requirements .venv-ecosystem/requirements .venv-oldest/requirements:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile -r $<
	touch $@

.venv/package: .venv/requirements $(BUILD_INPUTS)
	MKLDNN_BN_PORTABLE16=1 MKLDNN_BN_THIS_CPU=1 MKLDNN_BN_OBJECTS=build/objects \
	  $(BIN)/pip install -q --no-build-isolation -e .
	touch $@

.venv-demo/package: .venv-demo/requirements $(PACKAGE)
	MKLDNN_BN_THIS_CPU=1 .venv-demo/bin/pip install -q .
	touch $@

.venv-ecosystem/package: .venv-ecosystem/requirements dist/built
	.venv-ecosystem/bin/pip install -q --force-reinstall --no-deps dist/*.whl
	touch $@

# libgomp stays out of the wheel: the process must have one OpenMP runtime, and torch brings it.
dist/built: .venv/requirements $(PACKAGE)
	rm -rf dist build/wheel
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(BIN):$$PATH" auditwheel repair \
	  --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist
	touch $@
