# Each target sets up what it needs in .venv. Only Python 3.10 or later is required.

PYTHON ?= python3

.PHONY: demo test

demo: .venv/.installed
	.venv/bin/python example_project/demo.py

test: .venv/.installed
	.venv/bin/tox

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.[embedded]' 'tox>=4.22'
	touch $@
