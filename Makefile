PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint check-install bench docs

demo: $(VENV)/base.done
	$(BIN)/convolt demo

test: $(VENV)/dev.done
	$(BIN)/pytest -q -n auto

lint: $(VENV)/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run the demo outside the checkout, installed from a wheel and then from this repository's HEAD.
check-install: $(VENV)/dev.done
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(BIN)/python -m build --wheel --outdir "$$scratch" . >/dev/null && \
	cd "$$scratch" && $(PYTHON) -m venv env && \
	env/bin/pip install -q ./*.whl && env/bin/convolt demo && \
	env/bin/pip install -q --force-reinstall --no-deps "git+file://$(CURDIR)" && env/bin/convolt demo

docs: $(VENV)/dev.done
	$(BIN)/python docs/make_api.py
	$(BIN)/python benchmarks/chart.py docs/performance.md docs/speedups.png

bench: $(VENV)/dev.done
	$(BIN)/python benchmarks/suite.py

$(VENV)/base.done: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/dev.done: $(VENV)/base.done
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip uninstall -q -y openvino-telemetry
	touch $@
