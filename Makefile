PYTHON ?= python3
# `make serve RUNTIME=cpu` overrides the choice.
RUNTIME ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
SERVE := .venv-$(RUNTIME)
DEV := .venv

.PHONY: serve test lint bench openapi

serve: $(SERVE)/installed
	$(SERVE)/bin/maculens serve $(ARGS)

test: $(DEV)/installed
	$(DEV)/bin/pytest $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

bench: $(SERVE)/installed
	$(SERVE)/bin/python benchmarks/overhead.py $(or $(IMAGES),$(error set IMAGES to a folder of JPEGs))

openapi: $(SERVE)/installed
	$(SERVE)/bin/maculens openapi > openapi/openapi.json
	$(SERVE)/bin/maculens openapi --postman > openapi/postman.json

retina.jpg:
	$(PYTHON) scripts/fetch_sample.py $@

$(SERVE)/installed: EXTRAS = $(RUNTIME)
$(DEV)/installed: EXTRAS = cpu,dev
$(SERVE)/installed $(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
