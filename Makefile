BIN := .venv/bin
PYTHON ?= python

.PHONY: demo run test lint pytest browser

demo: .venv/installed
	$(BIN)/python -m openllm demo

run: .venv/installed
	$(BIN)/python app.py

test:
	$(MAKE) --no-print-directory -j3 lint pytest

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

pytest: .venv/dev-installed browser
	$(BIN)/pytest -q -n 2 --dist worksteal

browser:
	@command -v "$${CHROMIUM:-chromium}" >/dev/null || { apt-get update -qq && apt-get install -y -qq chromium; } \
		|| { echo "Install Chromium, or name its program in CHROMIUM."; exit 1; }

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv/dev-installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e '.[dev]'
	touch $@ .venv/installed
