PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test format benchmarks

demo: .venv/installed
	$(BIN)/bothways fill "The ___ barked at the ___{1} all night."
	$(BIN)/bothways score "She poured the [[coffee]] into her mug."

# Compiling only what the tests import, as they import it, saves minutes of installing.
test: INSTALL += --no-compile
test: export PYTHONDONTWRITEBYTECODE =
test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest --numprocesses 2 --dist worksteal

format: .venv/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# benchmarks/README.md says what DATA must hold.
benchmarks: .venv/installed-benchmarks
	@test -d "$(DATA)" || { echo "Name the folder of benchmark data: make benchmarks DATA=..." >&2; exit 2; }
	$(BIN)/python benchmarks/accuracy.py "$(DATA)/cloze/one_word.jsonl" "$(DATA)/cloze/two_words.jsonl"
	$(BIN)/python benchmarks/speed.py "$(DATA)/cloze/one_word.jsonl"
	$(BIN)/python benchmarks/memory.py "$(DATA)/cloze/one_word.jsonl" "$(DATA)/gutenberg/wizard_of_oz.txt"
	$(BIN)/python benchmarks/training.py "$(DATA)/wikitext/wiki.train.head.raw"
	$(BIN)/python benchmarks/decoding.py

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "bothways needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable ".[$*]"
	@touch $@
