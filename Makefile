PYTHON ?= python3
DEVICE ?= cpu
TOX := .venv/bin/tox

.PHONY: bench docs env scores test test-site clean

docs test test-site: $(TOX)
	JOB=$@ $(TOX) run $(TOXFLAGS)

env: $(TOX)
	$(TOX) run --notest

bench: $(TOX)
	$(TOX) run -e bench -- --device $(DEVICE) --output docs/results/$(DEVICE).json \
		$(if $(ONLY),--only "$(ONLY)" --update,--force)

scores: $(TOX)
	$(TOX) run -e scores -- $(if $(ONLY),--only $(ONLY))

$(TOX):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "tox>=4.21"

clean:
	rm -rf .venv .tox build docs/_build docs/api/generated docs/gallery
