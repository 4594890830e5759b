PYTHON ?= python3
TOX := .venv/bin/tox

.PHONY: docs test clean

docs: $(TOX)
	$(TOX) run -e docs

test: $(TOX)
	$(TOX) run -e test

$(TOX):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "tox>=4.21"

clean:
	rm -rf .venv .tox docs/_build docs/api/generated docs/gallery
