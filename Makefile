# Each target sets up what it needs in .venv and .tox. Only Python 3.10 or later is required.

PYTHON ?= python3

.PHONY: demo quick test surface

demo: .venv/.installed
	.venv/bin/python example_project/demo.py

# ARGS goes to pytest.
quick: .venv/.installed
	.venv/bin/tox -e quick -- $(ARGS)

test: .venv/.installed
	.venv/bin/tox -- $(ARGS)

surface: .venv/.installed
	.venv/bin/tox -e tests --notest
	.tox/tests/bin/python -m tools.surface

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.[embedded]' 'tox>=4.22'
	touch $@
