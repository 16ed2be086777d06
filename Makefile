BIN := .venv/bin
READY := .venv/.installed

.PHONY: install run test lint format clean

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || { python=$$(scripts/find-python) && "$$python" -m venv .venv; }
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(READY)
	$(BIN)/egressguard serve --policy policies/starter.yaml

test: $(READY)
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'not docker' $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

clean:
	rm -rf .venv .cache build dist *.egg-info
