VENV ?= .venv
# Empty means the version in .python-version. uv downloads one that is not installed.
PYTHON ?=
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist worksteal --quiet

BIN := $(VENV)/bin
LOCAL_UV := $(CURDIR)/.uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
INSTALL := "$(UV)" pip install --quiet --python $(VENV)

INSTALL_ARGS_base := --editable .
INSTALL_ARGS_dev := --editable . --requirements pyproject.toml --all-extras --group dev
INSTALL_ARGS_peers := $(INSTALL_ARGS_dev) --group peers

DEMO_TASKS := sb3_qext.envs.diagnostic_tasks
DEMO_LABELS := \
	--label 'overestimation ($(DEMO_TASKS):Overestimation-v0)=Overestimation (chosen for Double)' \
	--label 'similar_actions ($(DEMO_TASKS):SimilarActions-v0)=Similar actions (chosen for dueling)' \
	--label 'rare_reward ($(DEMO_TASKS):RareReward-v0)=Rare reward (chosen for priorities)'

.PHONY: demo test lint docs speed test-slow test-integrations test-python-3.15 compiler browser

demo: $(VENV)/installed-base
	@out=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/sb3-qext train experiment=demo output_dir=$$out $(DEMO_ARGS) && \
	$(BIN)/sb3-qext report $$out --baseline dqn $(DEMO_LABELS)

test: $(VENV)/installed-dev | browser
	$(BIN)/pytest -m "not slow" $(PYTEST_ARGS)

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -m slow $(PYTEST_ARGS)

test-integrations: $(VENV)/installed-dev
	$(BIN)/pytest $(PYTEST_ARGS) tests/integrations/test_*.py

# The extras that the tests need have no wheels for 3.15, so a short sweep and its report run there.
test-python-3.15:
	$(MAKE) demo PYTHON=3.15 VENV=.venv-3.15 DEMO_ARGS="algo=rainbow,dqn seed=0 total_timesteps=2000"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed-dev
	$(BIN)/pytest $(PYTEST_ARGS) tests/manual/test_examples.py
	$(BIN)/mkdocs build --strict --quiet

speed: $(VENV)/installed-peers
	$(BIN)/python benchmarks/speed $(ROWS)

# Box2D is built from source, and the tests compile the update.
$(VENV)/installed-dev $(VENV)/installed-peers: | compiler
compiler:
	@scripts/require_program.sh g++ $(CXX) g++ clang++

browser:
	@scripts/require_program.sh chromium chromium chromium-browser google-chrome

$(VENV)/installed-%: pyproject.toml $(VENV)/created
	@echo "Installing into $(VENV)"
	@$(INSTALL) $(INSTALL_ARGS_$*)
	@touch $@

# PyPI's torch for Linux is a CUDA build of several GB, so a machine without a GPU tries PyTorch's CPU index once.
$(VENV)/created: | $(filter $(LOCAL_UV),$(UV))
	@test -d $(VENV) || "$(UV)" venv --quiet $(if $(PYTHON),--python $(PYTHON)) $(VENV)
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo "$(VENV) does not have Python 3.14 or later. Remove it with: rm -r $(VENV)" >&2; exit 1; }
	@echo "Installing torch into $(VENV)"
	@nvidia-smi -L >/dev/null 2>&1 || \
		UV_HTTP_RETRIES=0 UV_HTTP_CONNECT_TIMEOUT=5 $(INSTALL) --torch-backend cpu torch 2>/dev/null || \
		echo "PyTorch's CPU index is unreachable: using PyPI's build, which is larger"
	@touch $@

# Run outside the checkout, where pyenv would resolve python3 to a .python-version that may not be installed yet.
$(LOCAL_UV):
	@echo "Installing uv into .uv"
	@cd / && python3 -m venv "$(CURDIR)/.uv"
	@.uv/bin/python -m pip install --quiet uv
