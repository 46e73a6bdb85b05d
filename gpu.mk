# Tests and benchmarks on a GPU: see docs/gpu.md.

GPU_BIN := .venv-gpu/bin
GPU_PYTHON ?= 3.12
GPU_WORKERS ?= 8
GPU_PACKAGES := --editable '.[cuda]' httpx hypothesis pytest pytest-trio pytest-xdist

GPU_TESTS := test-gpu-kernels test-gpu-tiles test-gpu-engine test-gpu-speculation
test-gpu-kernels: FILES := kernels sparse_kernels quantised_kernels encoder_kernels sampler
test-gpu-tiles: FILES := cuda tiles
test-gpu-engine: FILES := same_bits vision_models
test-gpu-speculation: FILES := speculation

.PHONY: test-gpu $(GPU_TESTS) bench-gpu gpu-wheels

test-gpu: $(GPU_TESTS)

$(GPU_TESTS): .venv-gpu/installed
	TRITON_INTERPRET=0 TESTED_KERNELS=cuda OMP_NUM_THREADS=1 $(GPU_BIN)/python -P -m pytest \
		--numprocesses $(GPU_WORKERS) -m 'not soak and not real_model' $(FILES:%=tests/gpu/test_%.py)

bench-gpu: .venv-gpu/installed
	$(GPU_BIN)/python benchmarks/gpu.py $(ARGS)

# All that a host without a network may lack, if it has torch and Triton.
gpu-wheels:
	rm -rf wheels
	grep -vE '^(torch|triton)==' requirements.lock | $(PYTHON) -m pip download --quiet --dest wheels --no-deps \
		--only-binary :all: --python-version $(GPU_PYTHON) \
		--requirement /dev/stdin setuptools cupy-cuda13x cuda-pathfinder

# The lock file's torch may be built for CPUs, so a GPU gets an environment of its own.
.venv-gpu/installed: pyproject.toml
ifeq ($(wildcard wheels),)
	test -x $(GPU_BIN)/pip || $(PYTHON) -m venv .venv-gpu
	$(GPU_BIN)/pip install --quiet $(GPU_PACKAGES)
else
	$(PYTHON) -m venv --without-pip .venv-gpu
	@# Not --system-site-packages, which misses the host's packages if they are in an environment too.
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		> "$$($(GPU_BIN)/python -c 'import site; print(site.getsitepackages()[0])')/host.pth"
	$(GPU_BIN)/python -m pip install --quiet --no-index --find-links wheels $(GPU_PACKAGES)
endif
	touch $@
