# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-warn-conflicts
CORE_TESTS := $(patsubst %,tests/%.py,test_index kernels/test_native autograd/test_wrapping autograd/test_terms surfaces/test_surfaces) \
	$(patsubst %,tests/ops/test_%.py,faces neighbors signed rays intersections)
OLDEST := $(shell sed -n '/^dependencies/,/^]/p' pyproject.toml | grep -oE '"[a-z-]+>=[0-9.]+"' | grep -v torch | sed 's/>=/==/')
export TI_SKIP_VERSION_CHECK := ON

.PHONY: test test-all demo lint check-slow check-cuda check-wheel check-pytorch3d check-oldest check-3.14 gpu-report bench docs pictures notebooks clean

$(VENV)/.core: pyproject.toml
	@$(PYTHON) tools/check_python.py
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
	$(PIP) --editable ".[plot]"
	# theseus needs torch while it builds, and its CHOLMOD solver would need a system library.
	$(PIP) setuptools wheel scipy torchlie torchkin semantic-version
	THESEUS_FORCE_CUDA=0 $(PIP) --no-deps --no-build-isolation theseus-ai
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) --editable ".[dev]"
	touch $@

$(VENV)/.docs: $(VENV)/.dev
	$(PIP) --editable ".[docs]"
	touch $@

$(VENV)/.ptxas: $(VENV)/.core
	$(PIP) nvidia-cuda-nvcc-cu12
	touch $@

$(VENV)/.peers: $(VENV)/.core
	for peer in open3d fcpw python-fcl fpsample warp-lang libigl pykdtree pynanoflann vtk gpytoolbox fast-simplification pot small_gicp; do $(PIP) $$peer || echo "no $$peer here"; done
	touch $@

# torch's threads would otherwise spin against the other test process.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -m "not slow" --numprocesses 2 --dist loadfile $(ARGS)

# The notebooks, whole programs, and torch's compilers.
check-slow: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -m slow --numprocesses 2 --dist worksteal $(ARGS)

# Every case on every back end.
test-all:
	$(MAKE) test check-slow check-cuda ARGS=--all

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py $(if $(MESH),"$(MESH)") $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-cuda: $(VENV)/.dev $(VENV)/.ptxas
	$(BIN)/python tools/check_cuda.py $(ARGS)

check-wheel: $(VENV)/.dev
	$(BIN)/python tools/check_wheel.py

# conda-forge's build is for another Python, but only its Python files are needed.
check-pytorch3d: $(VENV)/.dev
	test -d build/pytorch3d || micromamba create -qy -p ./build/pytorch3d -c conda-forge --no-deps pytorch3d=0.7.4
	$(PIP) iopath
	PYTORCH3D=build/pytorch3d/lib/python3.9/site-packages $(BIN)/pytest -q tests/compat/test_install.py

# The core of the suite at the lower bounds of pyproject.toml.
check-oldest:
	$(call core_tests,3.10,pytorch-cpu=2.6,$(OLDEST),tests/io)

# The same on Python 3.14, where the kernels compile with Taichi's fork.
check-3.14:
	$(call core_tests,3.14,pytorch-cpu)

# Arguments: the Python, conda-forge's torch, pip's requirements, and more tests.
define core_tests
	test -d build/python-$1 || micromamba create -qy -p ./build/python-$1 -c conda-forge python=$1 $2 pip
	build/python-$1/bin/python -m pip install --quiet --editable ".[scans]" pytest pytest-xdist $3
	OMP_WAIT_POLICY=PASSIVE build/python-$1/bin/python -m pytest -q -m "not cuda" -k "not gpu-shape" \
		--numprocesses 2 --dist loadfile $(CORE_TESTS) $4
endef

gpu-report: $(VENV)/.dev
	$(PIP) warp-lang || echo "no Warp here"
	$(BIN)/python tools/gpu_report.py $(ARGS)

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/run.py $(if $(LARGE),--large "$(LARGE)") $(if $(SMALL),--small "$(SMALL)") $(ARGS)

# The pages are copied as they lie, so that their links hold both in the repository and on the site.
docs: $(VENV)/.docs
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md LICENSE docs notebooks build/manual
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

pictures: $(VENV)/.dev
	$(BIN)/python tools/draw_pictures.py

notebooks: $(VENV)/.dev
	$(BIN)/python tools/run_notebooks.py

clean:
	rm -rf $(VENV) out dist build
