PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SIGNATURES := .venv/signatures/.fetched
CLIENTS := .venv/clients/.installed
AGENTS := .venv/agents/.installed
QUANTIZERS := .venv/quantizers/.installed
KUBERNETES := .venv/kubernetes/.installed

# Without bytecode, a worker takes three times as long to start. pip would spend minutes on all of it, so it writes none,
# and `make install` imports what a worker does. That also serves those who set this variable, or cannot write to .venv.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test-tools test test-all gpu-check offline-kit lint bench clean

install: $(INSTALLED)

# torch goes first, so that a CPU build which pip can find is not passed over for a newer CUDA one.
$(INSTALLED): pyproject.toml setup.py constraints.txt transfer_backends/copy.cpp $(wildcard pdserve/kernels/cpu/csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: pdserve needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	@echo "Setting up .venv and building the kernels. This takes a few minutes, once."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,bench,k8s,otel,plot,mooncake,nixl,ascend,xgrammar,outlines]'
	$(BIN)/python -c 'import pdserve.cli, pdserve.engine.leader, router.app'
	TRANSFORMERS_VERBOSITY=error $(BIN)/python -c 'import sys; sys.modules["torch"] = None; import pdserve.api.server; from transformers import AutoTokenizer, LlamaConfig'
	@touch $@

# Tests read the signatures of the `cuda` extra from its wheels, with the oldest FlashInfer that it allows. None is installed.
$(SIGNATURES): FETCH = $(BIN)/pip download --quiet --no-deps --only-binary :all: --platform manylinux2014_x86_64 --dest $(@D)
$(SIGNATURES): constraints.txt | $(INSTALLED)
	rm -rf $(@D)
	$(FETCH) --constraint constraints.txt flashinfer-python sglang-kernel
	$(FETCH) flashinfer-python==0.6.18
	@touch $@

# lm-eval and guidellm need many packages, so they have an environment of their own.
$(CLIENTS): tests/clients/requirements.txt | $(INSTALLED)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint $< torch
	$(@D)/bin/pip install --quiet --requirement $<
	@touch $@

# So have openai-agents, LangChain and LiteLLM, which need no torch.
$(AGENTS): tests/clients/agents/requirements.txt | $(INSTALLED)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

# ModelOpt, AutoAWQ and AutoRound write checkpoints for the tests. They use .venv's torch, and stay off its path.
$(QUANTIZERS): tests/support/quantizer_requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	@touch $@

# The tests of the chart take these from here or from PATH, and are skipped without them.
$(KUBERNETES):
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		etcd kubernetes-helm=4 kubernetes-server=1.34
	@touch $@

demo: install
	@$(BIN)/python examples/demo.py

test-tools: install $(SIGNATURES) $(if $(shell command -v micromamba),$(KUBERNETES))

# The unit tests only compute, so they run one to a core, and torch's threads must not spin while they wait for one.
# The process tests have sockets and deadlines, and spend much of their time waiting. Three files of them run at
# once, with forked servers (tests/support/fork_server.py).
UNIT_TESTS := tests/pdserve --ignore tests/pdserve/cli
PROCESS_TESTS := tests/pdserve/cli $(filter-out tests/pdserve/,$(wildcard tests/*/ tests/test_*.py))
FILES_AT_ONCE ?= 3
test: CHOICE = -m 'not matrix'
test-all: $(CLIENTS) $(AGENTS) $(QUANTIZERS)
test test-all: test-tools
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest $(CHOICE) --numprocesses 2 --dist worksteal $(UNIT_TESTS)
	OMP_WAIT_POLICY=passive $(BIN)/pytest $(CHOICE) --numprocesses $(FILES_AT_ONCE) --dist loadgroup --no-loadscope-reorder $(PROCESS_TESTS)

# It installs nothing, so that it runs with no network: in .venv if that is set up, and otherwise with PYTHON.
gpu-check: RUN = $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check:
	@$(RUN) -m bench.gpu.check $(ARGS)

# KIT_PYTHON is the version of Python on the GPU machine.
offline-kit: KIT_PYTHON ?= 3.12
offline-kit: install
	@$(BIN)/python -m bench.gpu.kit offline-kit --python-version $(KIT_PYTHON)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A script fails if it misses a target, and the others still run. TRACE is the Mooncake project's conversation_trace.jsonl.
bench: TRACED = $(if $(TRACE),--trace $(TRACE))
bench: install $(CLIENTS)
	@failed=; for script in serving.speed "serving.speed --model HuggingFaceTB/SmolLM2-360M-Instruct" "serving.speed --large" \
		quantization serving.speculation steps.default_drafts "serving.goodput $(TRACED)" serving.disaggregation \
		serving.agreement serving.grammars serving.memory serving.failover serving.request_cost serving.body_memory \
		engine hybrids steps.scaling steps.parallelism steps.kv_cache_dtype transfer handover.plan handover.perplexity \
		planner.predictions "planner.scale $(TRACED)" routing.cpu_time chaos; \
	do echo "== $$script"; $(BIN)/python -m bench.$$script || failed="$$failed $$script"; done; \
	test -z "$$failed" || { echo "error: these failed:$$failed"; exit 1; }

clean:
	rm -rf .venv build dist offline-kit *.egg-info pdserve/kernels/cpu/*.so transfer_backends/*.so
