PYTHON ?= python3
IDEA ?= realnvp
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: install run lint test test-slow system-packages

install: .venv/.installed

run: .venv/.installed
	.venv/bin/mlflow run . --env-manager local -P idea=$(IDEA) $(ARGS)

lint: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: lint system-packages
	.venv/bin/pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.installed-dev system-packages
	.venv/bin/pytest -n 2 --dist worksteal -m slow

system-packages:
	bash tests/install-system-packages.sh

.venv/.installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -c constraints.txt -e .
# pip leaves this out for an editable install, and many containers forbid Python to do it later.
	.venv/bin/python -m compileall -q stagebench
	touch $@

.venv/.installed-dev: .venv/.installed
	.venv/bin/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
