PYTHON ?= python3
BIN := .venv/bin
CUDA_PYTHON := $(CURDIR)/.venv-cuda/bin/python
CUDA_TESTS := $(shell find tests -name 'test_*_cuda.py')
# More workers than two cores, since most tests wait for other processes.
PYTEST := $(BIN)/pytest --numprocesses 4 --dist loadgroup --timeout 600
export MLFLOW_DISABLE_TELEMETRY := true
export HF_HUB_DISABLE_TELEMETRY := 1
export AWS_EC2_METADATA_DISABLED := true
# The tests start thousands of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-system test-cuda test-oldest-lightning test-oldest-transformers lint gpu-check constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Cumulus without extras. Most of what its dependencies hold is never imported, so pip need not compile it.
.venv-demo/installed: pyproject.toml constraints.txt
	test -x .venv-demo/bin/python || $(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

demo: .venv-demo/installed
	.venv-demo/bin/cumulus demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m 'not cuda and not cuda_build and not system'

# Needs Slurm, HTCondor, container runtimes and Chromium, which .ci/run installs. Each cluster gets a worker of its own.
test-system: install
	$(PYTEST) -m 'system and not cuda_build'

# PyTorch's CUDA build, which takes 7 GB. Cumulus is taken out again, since a rehearsed command must do without it.
.venv-cuda/installed: pyproject.toml constraints.txt constraints-cuda.txt
	test -x $(CUDA_PYTHON) || $(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt | cat - constraints-cuda.txt > .venv-cuda/constraints.txt
	$(CUDA_PYTHON) -m pip install --quiet --constraint .venv-cuda/constraints.txt '.[cuda-tests]'
	$(CUDA_PYTHON) -m pip uninstall --quiet --yes lightning-cumulus
	touch $@

# Rehearsals, and then our own CUDA code on stand-in GPUs. Neither needs a real one.
test-cuda: install .venv-cuda/installed
	CUDA_PYTHON=$(CUDA_PYTHON) $(PYTEST) --numprocesses 2 -m cuda_build
	$(BIN)/python tests/support/on_stand_in.py $(CUDA_PYTHON) -m pytest --numprocesses 2 --timeout 600 -m cuda $(CUDA_TESTS)

# The oldest transformers that the callback admits, in front of the pinned one. It cannot resume two ranks on the CPU.
test-oldest-transformers: install
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/oldest-transformers transformers==5.3.0 huggingface-hub==1.3.0 tokenizers==0.22.2 httpx==0.28.1 httpcore==1.0.9
	PYTHONPATH=$(CURDIR)/.venv/oldest-transformers $(PYTEST) --numprocesses 2 -p no:huggingface_hub tests/cumulus/integrations/test_trainer_resume.py::test_a_resume_is_exact -k "not ranks"

# The oldest Lightning that pyproject.toml admits, in front of the pinned one.
test-oldest-lightning: install
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/oldest lightning==2.6.0 pytorch-lightning==2.6.0
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) tests/lightning_cumulus/test_exact_resume.py tests/lightning_cumulus/test_script_state.py

# Runs from the source tree with whichever Python has CUDA, and fails if that Python sees no GPU.
gpu-check:
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch sees no GPU.")'
	$(PYTHON) -m pytest -rP -m cuda $(CUDA_TESTS)

# Pins what is installed now. Local version labels such as +cpu are dropped, so that any build of torch satisfies the pin.
constraints:
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt
