BIN := .venv/bin
READY := .venv/.installed
# pip follows the user's own settings for an index. CI uses uv, which is quicker.
PIP := $(BIN)/python -m pip
# A second environment, with the compiled wheel in place of the checkout.
COMPILED := .cache/compiled
# A third, for the benchmarks.
MEASURED := .cache/measured
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile
# Folders of tests with targets of their own, so that `make test` stays under five minutes.
SLOW := conformance abuse workers clients sandbox agents

.PHONY: install wheel compiled test-compiled run test $(addprefix test-,$(SLOW)) test-docker test-cluster test-vm lint resolve format docs bench soak fuzz clean

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || { python=$$(scripts/find-python) && "$$python" -m venv .venv; }
	$(PIP) install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

wheel: dist/.built

dist/.built: setup.py pyproject.toml $(shell find egressguard -type f -not -name '*.pyc') | $(READY)
	rm -rf build dist
	EGRESSGUARD_COMPILE=1 $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	touch $@

compiled: $(COMPILED)/.installed

$(COMPILED)/.installed: dist/.built constraints.txt
	test -x $(COMPILED)/bin/python || $(BIN)/python -m venv $(COMPILED)
	$(BIN)/uv pip install --quiet --python $(COMPILED)/bin/python --constraint constraints.txt \
		--reinstall-package egressguard "$$(echo dist/*.whl)[dev]"
	touch $@

run: $(READY)
	$(BIN)/egressguard serve --policy policies/starter.yaml

test: $(READY)
	$(PYTEST) $(addprefix --ignore=tests/,$(SLOW)) $(ARGS)

$(addprefix test-,$(SLOW)): test-%: $(READY)
	$(PYTEST) tests/$* $(ARGS)

test-compiled: compiled
	$(COMPILED)/bin/egressguard --version | grep -F '(compiled)'
	$(COMPILED)/bin/pytest --numprocesses 3 --dist loadfile tests/conformance tests/abuse/test_memory.py $(ARGS)

test-docker: $(READY) wheel
	tests/docker/prepare
	$(BIN)/pytest -m docker tests/docker $(ARGS)

test-cluster: $(READY)
	tests/cluster/prepare
	$(BIN)/pytest -m docker tests/cluster $(ARGS)

test-vm: $(READY)
	tests/vm/run $(ARGS)

# Builds of Python differ in speed by a third, so the benchmarks use the same one on every machine.
$(MEASURED)/.installed: dist/.built constraints.txt
	test -x $(MEASURED)/bin/python || micromamba create --quiet --yes --prefix $(CURDIR)/$(MEASURED) \
		--override-channels --channel conda-forge "python=$$($(BIN)/python -V | grep -o '3\.[0-9]*')"
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(MEASURED)/bin/python --constraint constraints.txt \
		--reinstall-package egressguard dist/*.whl
	touch $@

bench: $(READY) $(MEASURED)/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt matplotlib
	$(BIN)/python -m bench --guard $(MEASURED)/bin/egressguard $(ARGS)

soak: $(READY)
	$(BIN)/python -m bench.soak $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pinned versions must install on each Python that the README names, not only on the one in use.
resolve: $(READY)
	for version in 3.12 3.13 3.14; do \
		$(BIN)/uv pip compile --quiet --python-version $$version --extra dev --constraint constraints.txt pyproject.toml >/dev/null || exit 1; \
	done

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(READY)
	$(BIN)/python scripts/reference.py

clean:
	rm -rf .venv .cache build dist *.egg-info
