PYTHON ?= python3
TOX := .venv/bin/tox

.PHONY: docs test clean

docs test: $(TOX)
	JOB=$@ $(TOX) run

$(TOX):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "tox>=4.21"

clean:
	rm -rf .venv .tox docs/_build docs/api/generated docs/gallery
