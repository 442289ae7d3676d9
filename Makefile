CACHE := $(or $(ZEROLAB_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/zerolab)
UV_VERSION := 0.13.15
UV := $(CACHE)/uv-$(UV_VERSION)/bin/uv
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo demo-here demo-clean test test-training-slow test-cluster test-vllm test-faults cluster-setup test-proxmox test-upgrade test-vm lint benchmark docs lock environment sandbox-host lab-setup

demo: ## Deploys the `local` lab and trains on it. Linux, as root.
	@demo/run.sh

demo-here: environment ## Trains the same run with no cluster and no root.
	@mkdir -p .zerolab
	zerolab train local demo --here --json >.zerolab/result.json || { cat .zerolab/result.json; exit 1; }
	@python demo/report.py .zerolab/result.json

demo-clean: environment ## Stops the demo's machines, and deletes their disks and the Pulumi state.
	zerolab sandbox down --delete >/dev/null
	rm -rf .zerolab/state .zerolab/fetched

test: environment
	pytest $(addprefix --ignore tests/,cluster proxmox training_slow upgrade vllm_serving vm)

test-training-slow: environment ## Host memory, NVMe, a full disk, op builds, a real chat model, Ollama and MLflow.
	python demo/fetch_model.py HuggingFaceTB/SmolLM2-135M-Instruct
	PYTHONPATH=tests python -m peers
	pytest -s tests/training_slow

test-cluster: cluster-setup ## Tests on real Pulumi and Kubernetes. Linux, as root.
	pytest tests/cluster -m "not long and not vllm" --durations 10

test-vllm: cluster-setup ## Real vLLM on the CPU: behind the gate, and in the same lab. As root.
	PYTHONPATH=tests python -m vllm_on_cpu
	pytest tests/vllm_serving
	pytest tests/cluster -m vllm

test-faults: cluster-setup ## The same lab with its parts killed, frozen and rebooted.
	pytest tests/cluster -m "long or before_long"

cluster-setup: lab-setup
	@demo/prepare-host.sh gcc:build-essential chromium:chromium rsync:rsync
	PYTHONPATH=tests python -m gpu_kit
	PYTHONPATH=tests python -m installs
	PYTHONPATH=tests python -m prometheus

test-proxmox: lab-setup ## The real Proxmox provider against a fake whose VMs boot. Linux, as root.
	@demo/prepare-host.sh gcc:build-essential
	PYTHONPATH=tests python -m installs
	PYTHONPATH=tests python -m proxmox.guests
	pytest tests/proxmox

test-upgrade: lab-setup ## From the release to this code, and on to the newest Kubernetes. As root.
	PYTHONPATH=tests python -m installs
	PYTHONPATH=tests python -m upgrade.setup
	pytest tests/upgrade -x --durations 0

test-vm: lab-setup ## A lab on emulated machines with kernels of their own. Linux, as root.
	@demo/prepare-host.sh qemu-system-x86_64:qemu-system-x86 qemu-img:qemu-utils
	PYTHONPATH=tests python -m installs
	PYTHONPATH=tests python -m vm.image
	pytest tests/vm -s --durations 0

benchmark: lab-setup
	python benchmarks/deploy.py
	PYTHONPATH=tests python benchmarks/scale.py
	PYTHONPATH=tests python benchmarks/crowd.py
	PYTHONPATH=tests python benchmarks/start.py
	PYTHONPATH=tests python benchmarks/planning.py
	python benchmarks/training.py
	python benchmarks/tuning.py
	python benchmarks/serving.py

lint: environment
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	git grep -lE '^#(!/bin/bash| shellcheck shell)' -- ':!*.py' | xargs shellcheck

docs: environment ## After a change to a key or a command.
	python docs/generate.py

lock: $(UV) ## After a change to pyproject.toml.
	"$(UV)" lock
	"$(UV)" export --quiet --only-group environment --no-emit-project --no-header --no-annotate --output-file training/environment.lock

environment: .venv/.synced

.venv/.synced: pyproject.toml uv.lock | $(UV)
	@echo "Installing Python packages into .venv (about 3 GB; 2 to 4 minutes)"
	"$(UV)" sync --quiet --locked --extra train
	@touch $@

$(UV):
	python3 -m pip install --quiet --root-user-action ignore --target "$(CACHE)/uv-$(UV_VERSION)" uv==$(UV_VERSION)

sandbox-host:
	@demo/prepare-host.sh

# Side by side, since each has stretches in which it waits for downloads or uses one core.
lab-setup: sandbox-host environment
	@zerolab tools install & tools=$$!; \
	zerolab sandbox build && python demo/fetch_model.py; status=$$?; \
	wait $$tools && exit $$status
