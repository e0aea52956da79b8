# Each target installs what it needs into .venv on first use.
# TensorFlow and the tested torch have no build for 3.15. There the newest torch is tested, without TensorFlow.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# Hundreds of tests start a process, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
# Most of what the frameworks install is never imported, so it is not compiled ahead.
PIP_INSTALL := $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check
# uv takes a quarter of pip's time, but does not know of a mirror that only pip was told about.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python $(1) || $(PIP_INSTALL) $(1)

# The object stores that the tests run against. A new version is a new stamp.
SEAWEEDFS := 4.18
AZURITE := 3.38.0
SERVERS := .venv-servers/seaweedfs-$(SEAWEEDFS).stamp .venv-servers/azurite-$(AZURITE).stamp
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
NPM ?= $(shell command -v npm)

# Runs every script that matches, going on after a failure and failing at the end.
run_each = failed=; for script in $(1); do echo "== $$script"; \
	$(BIN)/python $$script || failed="$$failed $$script"; done; \
	[ -z "$$failed" ] || { echo "failed:$$failed"; exit 1; }

.PHONY: demo test test-oldest lint bench stress servers proto
.NOTPARALLEL:

demo: .venv/demo.stamp
	$(BIN)/python examples/digits.py
	$(BIN)/python examples/resume.py
	$(BIN)/stepkeeper report runs/digits-resume/preempted -o runs/digits-resume/report.html

# Many tests wait on other processes, so there are more workers than the two cores of CI.
test: .venv/test.stamp servers
	$(BIN)/pytest -n 3 --dist worksteal

# The frameworks that need newer versions are left out, and their tests skip.
test-oldest: .venv-oldest/stamp
	.venv-oldest/bin/pytest -n 2

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.stamp servers
	@$(call run_each,benchmarks/bench_*.py)

stress: .venv/test.stamp servers
	@$(call run_each,tests/stress/stress_*.py)

servers: $(SERVERS)

proto: .venv-proto/stamp
	PATH="$(CURDIR)/.venv-proto/bin:$$PATH" python -m grpc_tools.protoc \
		-Isrc --python_out=src --mypy_out=src stepkeeper/stats/schema.proto

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(PIP_INSTALL) uv

.venv/%.stamp: pyproject.toml | $(BIN)/uv
	$(call install,--editable '.[$*]')
	@touch $@

# The tested torch goes in first and with pip, or gigabytes of CUDA would come with it.
.venv/test.stamp .venv/bench.stamp: .venv/torch.stamp
.venv/torch.stamp: | $(BIN)/python
	$(PIP_INSTALL) 'torch==2.13.0; python_version < "3.15"'
	@touch $@

.venv-servers/seaweedfs-%.stamp:
ifeq ($(CONDA),)
	@echo "no micromamba, mamba or conda to install SeaweedFS with, so the tests of S3 will skip"
else
	rm -rf .venv-servers/seaweedfs .venv-servers/seaweedfs-*.stamp
	$(CONDA) create -q -y -p "$(CURDIR)/.venv-servers/seaweedfs" --override-channels -c conda-forge seaweedfs=$*
	@touch $@
endif

.venv-servers/azurite-%.stamp:
ifeq ($(NPM),)
	@echo "no npm to install Azurite with, so the tests of Azure will skip"
else
	rm -f .venv-servers/azurite-*.stamp
	$(NPM) install --prefix .venv-servers --save-exact --ignore-scripts --no-audit --no-fund azurite@$*
	@touch $@
endif

.venv-oldest/stamp: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet torch==2.9.0
	.venv-oldest/bin/python -m pip install --quiet --editable . \
		$$(sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml) \
		hypothesis pytest pytest-timeout pytest-xdist scikit-learn structlog torchdata trio
	@touch $@

# Generated code needs a protobuf as new as its generator, so this is the oldest one for Python 3.14.
.venv-proto/stamp:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet grpcio-tools==1.75.1 mypy-protobuf
	@touch $@
