PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# What many servers still pin. The tests load exports with it.
OLDER := 'transformers==4.57.*' 'huggingface_hub==0.36.*' 'tokenizers==0.22.*'

.PHONY: install demo test test-all lint generated bench

install: $(READY)

# torch goes first and by its exact pin, so that no other package gets to choose its build.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,bitsandbytes,deepspeed,math,sweep]'
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/transformers-4.57 $(OLDER)
	touch $@

demo: $(READY)
	$(BIN)/ftcli train recipes/demo/demo.yaml --overwrite
	$(BIN)/ftcli evaluate runs/demo
	$(BIN)/ftcli generate runs/demo --base --max-new-tokens 30 "Turn off the cellar lights"
	$(BIN)/ftcli generate runs/demo "Turn off the cellar lights"

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-all: test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow
	if $(BIN)/python -c 'import torch; raise SystemExit(not torch.cuda.is_available())'; then \
		FTCLI_TEST_GPU=1 $(BIN)/python -m pytest -m gpu; fi

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.peers $(or $(DATA),$(error Give the data folder, as in make bench DATA=path)) $(ARGS)

generated: $(READY)
	$(BIN)/ftcli schema > schemas/recipe.schema.json
	$(BIN)/ftcli schema --markdown > docs/keys.md
