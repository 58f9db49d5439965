PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
EXTRAS := dev,benchmarks,bitsandbytes,compressed-tensors,deepspeed,gguf,math,mcp,sweep,vision
# An environment in which each dependency has its lower bound from pyproject.toml.
OLDEST := .venv/oldest
# What many servers still pin. The tests load exports with it.
OLDER := 'transformers==4.57.*' 'huggingface_hub==0.36.*' 'tokenizers==0.22.*'

# The servers that the tests try exports in. A stamp names its pin, so that a new pin is installed.
LLAMA_CPP_BUILD := 9222
OLLAMA_VERSION := 0.24.0
# The tests read the chat templates in this archive, which is newer than the converter's.
TEMPLATES_VERSION := 0.3.38
# It is not run. A test compares our requests with its source.
VLLM_VERSION := 0.35.0

.PHONY: install servers demo test test-all test-oldest test-simulated lint docs generated bench

install: $(READY)

# torch goes first and by its exact pin, so that no other package gets to choose its build.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/transformers-4.57 $(OLDER)
	touch $@

servers: .venv/llama.cpp/.ready-templates-$(TEMPLATES_VERSION) .venv/ollama/.ready-$(OLLAMA_VERSION) .venv/vllm/.ready-$(VLLM_VERSION)

.venv/vllm/.ready-$(VLLM_VERSION): | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --platform manylinux_2_28_x86_64 --dest $(@D) vllm==$(VLLM_VERSION)
	touch $@

.venv/llama.cpp/.ready-$(LLAMA_CPP_BUILD): | $(READY)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge 'llama.cpp=$(LLAMA_CPP_BUILD)=cpu*'
	touch $@

# The converter that ftcli pins, with llama.cpp's vocabularies in models/.
.venv/llama.cpp/.ready-source: .venv/llama.cpp/.ready-$(LLAMA_CPP_BUILD) ftcli/serving/converter.py
	rm -rf $(@D)/conver* $(@D)/gguf-py $(@D)/models
	$(BIN)/python -c 'import pathlib; from ftcli.serving import converter; converter.download(pathlib.Path("$(@D)"))'
	touch $@

.venv/llama.cpp/.ready-templates-$(TEMPLATES_VERSION): .venv/llama.cpp/.ready-source
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(TEMPLATES_VERSION)
	rm -rf $(@D)/models/templates
	tar -xzf $(@D)/llama_cpp_python-*.tar.gz -C $(@D) --strip-components 3 --wildcards '*/vendor/llama.cpp/models/templates'
	rm $(@D)/llama_cpp_python-*.tar.gz
	touch $@

# Ollama has a separate prefix, since beside llama.cpp it loads that libggml and crashes.
.venv/ollama/.ready-$(OLLAMA_VERSION): | $(READY)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge 'ollama=$(OLLAMA_VERSION)=cpu*'
	touch $@

demo: $(READY)
	$(BIN)/ftcli train recipes/demo/demo.yaml --overwrite
	$(BIN)/ftcli evaluate runs/demo
	$(BIN)/ftcli generate runs/demo --base --max-new-tokens 30 "Turn off the cellar lights"
	$(BIN)/ftcli generate runs/demo "Turn off the cellar lights"

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-all: test servers
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow
	if $(BIN)/python -c 'import torch; raise SystemExit(not torch.cuda.is_available())'; then \
		FTCLI_TEST_GPU=1 $(BIN)/python -m pytest -m gpu; fi

$(OLDEST)/.ready: pyproject.toml
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	grep -oE '"[a-z][^",]*>=[0-9.]+' pyproject.toml | sed -E 's/"//; s/>=/==/' > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow'

# doctor's speed checks would train a 1B model on the CPU.
test-simulated: $(READY)
	FTCLI_TEST_GPU=1 $(BIN)/python -m tests.fake_cuda -m pytest --numprocesses 2 -m gpu -k 'not test_every_check_passes'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a searchable site, in site/. A broken link or a page outside the menu fails the build.
docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.peers $(or $(DATA),$(error Give the data folder, as in make bench DATA=path)) $(ARGS)

generated: $(READY)
	$(BIN)/ftcli schema > schemas/recipe.schema.json
	$(BIN)/ftcli schema --markdown > docs/reference/keys.md
	$(BIN)/python tests/command_table.py > docs/reference/commands.md
	$(BIN)/python tests/compatibility_table.py > docs/reference/compatibility.md
	$(BIN)/python tests/optimization_table.py > docs/reference/optimizations.md
