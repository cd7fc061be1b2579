# Each install leaves a stamp in its environment, so running a target twice installs nothing.
PYTHON ?= python3
VENV := .venv
PEERS := .venv-peers
NO_MPI := .venv-torch
INTEL := .venv-intel
OPEN_MPI_5 := .venv-openmpi5
DEEPSPEED := .venv-deepspeed
ON_X86 = $(if $(filter x86_64,$(shell uname -m)),$(1))
TORCH := torch==2.13.0
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
# A file's tests share launches, so they stay on one worker.
SIDE_BY_SIDE := -n 3 --dist loadfile --no-loadscope-reorder
PACKAGING := pyproject.toml setup.py $(wildcard allreduce_bench/native/*.[ch])

.PHONY: bench setup quick test torch-conformance gpu-check lint peers installs

bench: $(VENV)/.core
	@mkdir -p out
	$(BIN)/python -m allreduce_bench -np 2 --csv out/allreduce.csv --plot out/allreduce.png
	@echo "The rows are in out/allreduce.csv, and the plot is out/allreduce.png"

setup: $(VENV)/.horovod $(VENV)/.torch $(VENV)/.stand-in

quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m 'not slow' $(TESTS)

test: setup $(PEERS)/.mpich $(OPEN_MPI_5)/.mpi $(NO_MPI)/.torch $(call ON_X86,$(INTEL)/.mpi) \
    $(if $(wildcard /etc/debian_version),$(VENV)/.slurm)
ifdef TESTS
	$(BIN)/python -m pytest $(TESTS)
else
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m 'not alone'; status=$$?; \
	    $(BIN)/python -m pytest -m alone && exit $$status
endif

# PyTorch's own tests of a backend, on Gloo and on ours.
torch-conformance: $(NO_MPI)/.expecttest
	OMP_NUM_THREADS=1 $(NO_MPI)/bin/python -m tests.programs.torch_conformance $(if $(RANKS),--ranks $(RANKS)) $(TESTS)

# Installs nothing: it runs on the torch or CuPy that $(PYTHON) has.
gpu-check:
	$(PYTHON) -m tests.programs.gpu_check $(PARTS)

# mypy checks our calls against the types that torch ships.
lint: $(VENV)/.torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

peers: $(VENV)/.horovod $(VENV)/.torch $(PEERS)/.mpich $(call ON_X86,$(INTEL)/.mpi $(DEEPSPEED)/.kernel)
	$(BIN)/python -m benchmarks $(if $(QUICK),--quick) $(if $(PUBLISH),--publish) $(SECTIONS)

installs:
	tests/installs.sh $(PYTHON) $(TORCH)

$(VENV)/pyvenv.cfg $(PEERS)/pyvenv.cfg $(NO_MPI)/pyvenv.cfg $(INTEL)/pyvenv.cfg $(OPEN_MPI_5)/pyvenv.cfg $(DEEPSPEED)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(VENV)/.core: $(PACKAGING) | $(VENV)/pyvenv.cfg
	$(BIN)/python $(PIP_INSTALL) -e '.[openmpi]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.core
	$(BIN)/python $(PIP_INSTALL) -e '.[openmpi,dev]'
	@touch $@

$(VENV)/.horovod: $(VENV)/.dev
	$(BIN)/python $(PIP_INSTALL) -e '.[openmpi,tensorflow]'
	$(BIN)/python -m allreduce_bench install-horovod
	@touch $@

$(VENV)/.torch: pyproject.toml | $(VENV)/.dev
	$(BIN)/python $(PIP_INSTALL) $(TORCH) transformers
	@touch $@

# NVIDIA's own packages, off the import path. The stand-ins are compiled against their headers.
$(VENV)/.cuda: | $(VENV)/.dev
	$(BIN)/python $(PIP_INSTALL) --upgrade --target $(VENV)/cuda cupy-cuda12x nvidia-nccl-cu12 \
	    nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12 nvidia-nvml-dev-cu12
	@touch $@

$(VENV)/.stand-in: $(VENV)/.cuda $(wildcard tests/support/stand_in/*.[ch]) tests/support/stand_in/build.sh
	tests/support/stand_in/build.sh $(VENV)/cuda/nvidia $(VENV)/stand-in
	@touch $@

$(VENV)/.slurm: tests/support/unpack_slurm.sh | $(VENV)/pyvenv.cfg
	rm -rf $(VENV)/slurm
	tests/support/unpack_slurm.sh $(VENV)/slurm
	@touch $@

# No two MPIs can share an environment, and one environment must have none.
$(PEERS)/.mpich: pyproject.toml | $(PEERS)/pyvenv.cfg $(VENV)/.core
	$(PEERS)/bin/python $(PIP_INSTALL) -e . mpich
	@touch $@

$(INTEL)/.mpi: pyproject.toml | $(INTEL)/pyvenv.cfg $(VENV)/.core
	$(INTEL)/bin/python $(PIP_INSTALL) -e . impi-rt
	@touch $@

# Only C programs run on it.
$(OPEN_MPI_5)/.mpi: | $(OPEN_MPI_5)/pyvenv.cfg
	$(OPEN_MPI_5)/bin/python $(PIP_INSTALL) 'openmpi>=5,<6'
	@touch $@

$(NO_MPI)/.torch: pyproject.toml | $(NO_MPI)/pyvenv.cfg $(VENV)/.core
	$(NO_MPI)/bin/python $(PIP_INSTALL) -e '.[torch]' $(TORCH)
	@touch $@

$(NO_MPI)/.expecttest: $(NO_MPI)/.torch
	$(NO_MPI)/bin/python $(PIP_INSTALL) expecttest
	@touch $@

# A peer for the benchmarks only. DeepSpeed compiles its kernel on first use.
$(DEEPSPEED)/.kernel: | $(DEEPSPEED)/pyvenv.cfg $(VENV)/.core
	$(DEEPSPEED)/bin/python $(PIP_INSTALL) -e '.[openmpi]' $(TORCH)
	DS_ACCELERATOR=cpu $(DEEPSPEED)/bin/python $(PIP_INSTALL) deepspeed==0.20.3
	PATH=$(CURDIR)/$(DEEPSPEED)/bin:$$PATH DS_ACCELERATOR=cpu TORCH_EXTENSIONS_DIR=$(CURDIR)/$(DEEPSPEED)/built \
	    python -c 'from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder as B; B().load()'
	@touch $@
