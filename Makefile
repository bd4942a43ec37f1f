# Every target sets up .venv/ first if it has to. Needs make, git and any Python 3.
PYTHON ?= python3
PYTHON_VERSION ?= 3.11
BIN := .venv/bin
UV = $$($(PYTHON) .ci/get_uv.py)

ifneq ($(shell uname -sm),Linux x86_64)
$(error fedweave needs Linux on x86-64, the only platform TensorFlow Federated 0.87 is built for. \
This is $(shell uname -sm). Use WSL 2 on Windows, or elsewhere a linux/amd64 container or machine)
endif

.PHONY: install demo test lint lock gpu-check

install: .venv/installed

.venv/installed: requirements.lock pyproject.toml
	@uv=$(UV) && set -x && \
	$$uv venv --quiet --allow-existing --python $(PYTHON_VERSION) .venv && \
	$$uv pip sync --quiet --python .venv --compile-bytecode requirements.lock && \
	$$uv pip install --quiet --python .venv --no-deps --editable .
	@touch $@

demo: install
	@$(BIN)/fedweave demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# FASHION and CIFAR may name the race's .npz files. Without them, its images are made up.
gpu-check: install
	$(UV) pip install --quiet --python .venv \
		"tensorflow[and-cuda]==$$(sed -n 's/^tensorflow==//p' requirements.lock)"
	$(BIN)/python benchmarks/gpu_check.py
	$(UV) venv --quiet --allow-existing --python $(PYTHON_VERSION) .tools/pfl
	$(UV) pip install --quiet --python .tools/pfl --compile-bytecode torch pfl==0.6.0
	unshare -rn sh -c 'ip link set lo up && $(BIN)/python benchmarks/speed/race.py tiny cnn resnet18 \
		--gpu --pfl .tools/pfl/bin/python --fashion "$(FASHION)" --cifar "$(CIFAR)"'

# Three packages are appended by hand because their own pins cannot be resolved: see pyproject.toml.
lock:
	$(UV) pip compile --quiet pyproject.toml --extra dask --extra ray --extra sites --extra s3 --group dev --python-version 3.11 \
		--no-annotate --no-header --output-file requirements.lock
	printf '%s\n' tensorflow-federated==0.87.0 tensorflow-privacy==0.9.0 \
		'ml-metadata==1.17.1; python_version < "3.12"' >> requirements.lock
