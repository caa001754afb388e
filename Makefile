BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Further flags for the command behind a target, such as: make serve ARGS='--prefill-tp 3'
ARGS ?=
# These run on every tested release of vLLM.
EVERY_RELEASE := tests/engine/test_versions.py tests/engine/test_async_scheduling.py tests/engine/test_async_states.py
# Makes vllm-ascend's environment a plain vLLM on the CPU.
WITHOUT_NPU := VLLM_TARGET_DEVICE=cpu VLLM_PLUGINS= PYTHONPATH=kvbaton/cli/startup KVBATON_HIDDEN_MODULES=torch_npu
# Lets any user make network namespaces, and ends every process with the tests, frozen or not.
ISOLATED := unshare --map-root-user --pid --mount-proc --kill-child

.PHONY: help setup serve test test-all test-faults test-ascend test-oldest test-monitoring test-device test-cluster triton images lint generate bench pins
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

setup: ## Build .venv, if anything has changed
	@bash scripts/setup.sh

serve: setup ## Serve a small model on port 8000
	@exec $(BIN)/kvbaton serve '$(MODEL)' $(ARGS)

triton: setup
	@bash scripts/setup-triton.sh

test: triton ## Run all tests but the slow ones, the faults tier and those on Kubernetes
	$(BIN)/pytest -m 'not slow and not cluster' $(ARGS)

test-all: triton ## Run all tests but those on Kubernetes
	$(BIN)/pytest -m 'not cluster' $(ARGS)
	$(ISOLATED) $(BIN)/pytest tests/faults $(ARGS)

test-faults: setup ## Kill, freeze and cut off real engines; ARGS='-m faults' adds the slow tests and the full soak
	$(ISOLATED) $(BIN)/pytest tests/faults -m 'not slow' $(ARGS)

test-ascend: ## Run the tests against the real vllm-ascend, with no NPU; ARGS='-m ascend' adds the slow ones
	@bash scripts/setup-ascend.sh
	.venv-ascend/bin/pytest tests/ascend -m 'not slow' $(ARGS)
	$(WITHOUT_NPU) .venv-ascend/bin/pytest $(EVERY_RELEASE)

test-oldest: setup ## Run a hand-over on real engines of the oldest vLLM that kvbaton takes
	@bash scripts/setup-oldest.sh
	env -u PYTHONDONTWRITEBYTECODE .venv-oldest/bin/pytest tests/engine/test_smoke.py $(EVERY_RELEASE) $(ARGS)

test-monitoring: setup ## Check the alerts and the dashboard with a real Prometheus, on real engines
	@bash scripts/setup-prometheus.sh
	$(BIN)/pytest tests/monitoring $(ARGS)

test-device: ## Test this machine's NPUs or GPUs, in the Python that has its vLLM: PYTHON, or python3
	@bash scripts/test-device.sh $(ARGS)

test-cluster: setup ## Run the tests on a real Kubernetes of their own; needs root
	tests/cluster/harness.sh test $(ARGS)

images: ## Build container images; ARGS=--help lists the kinds and options
	@bash scripts/images.sh $(ARGS)

lint: setup ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: setup ## Write the CRD and the references in docs/ from the code
	$(BIN)/python -m scripts.generate

bench: setup ## Run the benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

pins: ## Bring requirements.txt in line with pyproject.toml; ARGS=--upgrade moves every version
	@bash scripts/pins.sh $(ARGS)
