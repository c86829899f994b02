# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV := .venv
CLIENTS := $(VENV)/clients
BIN := $(VENV)/bin
# Tests run side by side, where threads that spin would starve one another.
SHARING := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1

.PHONY: demo test test-windows test-arm test-oldest test-newest check-workflow check-arm-kernels export race race-applications race-operators race-attention race-padding race-generation race-int8 race-mobile race-kernels race-reorders race-tuner race-pruned race-sizes race-published race-startup race-partitions race-serving race-callers simulate-scaling soak check-pool race-windows race-gpu clients same-code fuzz pretrain clean

demo test:
	$(PYTHON) tasks.py $@

# These need Linux on x86-64, and micromamba. ARGS go to pytest.
test-windows test-arm test-oldest test-newest: $(VENV)/.systems
	$(SHARING) tests/environments/$(@:test-%=%).sh $(ARGS)

check-workflow: $(VENV)/tools
	$</bin/actionlint

check-arm-kernels: $(VENV)/tools $(VENV)/.test
	PYTHONPATH=. $(BIN)/python benchmarks/arm_kernels.py $</bin/llvm-mca

export: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/export.py $(ARGS)

race: $(VENV)/.backends
	$(BIN)/python benchmarks/race.py $(ARGS)

race-applications: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/race_applications.py $(ARGS)

race-operators: $(VENV)/.backends
	$(BIN)/python benchmarks/sweep.py $(ARGS)

race-attention: $(VENV)/.product
	$(BIN)/python benchmarks/attention.py $(ARGS)

race-padding: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/padding.py $(ARGS)

race-generation: $(VENV)/.peers
	$(BIN)/python benchmarks/generation.py $(ARGS)

race-int8: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/int8.py $(ARGS)

race-mobile: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/mobile_int8.py $(ARGS)

race-pruned: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/pruning.py $(ARGS)

race-kernels: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/expressions.py $(ARGS)

race-reorders: $(VENV)/.product
	$(BIN)/python benchmarks/reorders.py $(ARGS)

race-tuner: $(VENV)/.tune
	$(BIN)/python benchmarks/tuning.py $(ARGS)

race-sizes: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/changing_sizes.py $(ARGS)

race-published: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/published.py $(ARGS)

race-startup: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/startup.py $(ARGS)

race-partitions: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/partitioning.py $(ARGS)

race-serving: $(VENV)/.backends
	$(BIN)/python benchmarks/serving.py $(ARGS)

race-callers: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/callers.py $(ARGS)

simulate-scaling: $(VENV)/.product
	$(BIN)/python benchmarks/scaling.py $(ARGS)

soak: $(VENV)/.product
	$(BIN)/python benchmarks/soak.py $(ARGS)

# Needs Spin. The tests check smaller cases.
check-pool:
	mkdir -p $(VENV)/spin
	cd $(VENV)/spin && for sizes in "-DJOBS=2 -DEXTRA=1" "-DJOBS=1 -DEXTRA=0 -DSECOND=4"; do \
	    spin $$sizes -a $(CURDIR)/tests/runtime/native/jobs.pml && cc -w -O2 -DSAFETY -o pan pan.c && \
	    ./pan -w26 > log; grep -E "errors:|states, stored" log; \
	    grep -q "errors: 0" log && ! grep -qE "too small|not completed" log || exit 1; done

race-windows: $(VENV)/.systems $(VENV)/.backends
	$(BIN)/python benchmarks/systems.py tests/environments/windows.sh python

race-gpu: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/gpu.py $(ARGS)

clients: $(CLIENTS)/.installed
	$(CLIENTS)/bin/python benchmarks/clients/compare.py $(ARGS)

same-code: $(VENV)/.test
	$(BIN)/python benchmarks/same_code.py $(ARGS)

fuzz: $(VENV)/.test
	$(BIN)/python -m tests.fuzz.mutations 0 2000
	$(BIN)/python -m tests.fuzz.random_graphs 0 10000

pretrain: $(VENV)/.tune
	$(BIN)/python benchmarks/pretrain.py --records $(VENV)/pretraining.sqlite $(ARGS)

clean:
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(VENV)/tools: | $(VENV)/.product
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge actionlint "llvm-tools>=20"

# The published packages get their own environment, since Optimum needs an older transformers.
$(CLIENTS)/.installed: pyproject.toml benchmarks/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --editable . -r benchmarks/clients/requirements.txt
	touch $@

$(VENV)/.%: pyproject.toml
	$(PYTHON) tasks.py install $*
