PYTHON ?= python3
# `make serve RUNTIME=cpu` overrides the choice.
RUNTIME ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
SERVE := .venv-$(RUNTIME)
DEV := .venv
PHOTOGRAPHS = $(or $(IMAGES),$(error set IMAGES to a folder of JPEGs))

.PHONY: serve test lint bench endurance gpu-check check-deployment openapi

serve: $(SERVE)/installed
	$(SERVE)/bin/maculens serve $(ARGS)

test: $(DEV)/installed
	$(DEV)/bin/pytest $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

bench: $(DEV)/installed .venv-peers-cpu/installed
	$(DEV)/bin/python benchmarks/side_by_side.py $(PHOTOGRAPHS) .venv-peers-cpu/bin/python

endurance: $(DEV)/installed
	$(DEV)/bin/python benchmarks/endurance.py $(PHOTOGRAPHS)

gpu-check: .venv-dev-gpu/installed .venv-peers-gpu/installed
	.venv-dev-gpu/bin/python benchmarks/gpu.py $(PHOTOGRAPHS) .venv-peers-gpu/bin/python \
		$(or $(LABELS),$(error set LABELS to DATA/fundus/labels.csv DATA/oct/labels.csv))

# Needs hadolint, docker-compose and kubectl. `make test` checks the rest of deploy/.
check-deployment: $(DEV)/installed
	hadolint docker/Dockerfile docker/bridge/Dockerfile
	docker-compose --profile "*" config --quiet
	mkdir -p build
	kubectl kustomize deploy/kubernetes/gpu > build/gpu.yaml
	$(DEV)/bin/kubernetes-validate --strict build/gpu.yaml

openapi: $(SERVE)/installed
	$(SERVE)/bin/maculens openapi > openapi/openapi.json
	$(SERVE)/bin/maculens openapi --postman > openapi/postman.json

retina.jpg:
	$(PYTHON) scripts/fetch_sample.py $@

$(SERVE)/installed: EXTRAS = $(RUNTIME)
$(DEV)/installed: EXTRAS = cpu,dev
.venv-dev-gpu/installed: EXTRAS = gpu,dev
$(SERVE)/installed $(DEV)/installed .venv-dev-gpu/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

.venv-peers-%/installed: pyproject.toml benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]" -r benchmarks/peers/requirements.txt
	touch $@
