PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo lint test test-thorough test-wheel
.PHONY: test-platforms test-windows test-cortex-a76 test-cortex-a72

demo: $(VENV)/installed
	mkdir -p build
	$(BIN)/convopt compile samples/tiny_mobilenet.onnx -o build/tiny_mobilenet.convopt.onnx
	$(BIN)/convopt verify build/tiny_mobilenet.convopt.onnx --against samples/tiny_mobilenet.onnx

# Many tests start a process, which bytecode speeds up. Neighbouring tests share generated code, and
# worksteal keeps them on one worker. The workers fill every core, so BLAS threads would only spin.
test: SELECTED := not thorough
test-thorough: SELECTED := thorough
test test-thorough: $(VENV)/installed-test
	$(BIN)/python -m compileall -q convopt passes cost_models
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal \
		-m "$(SELECTED) and not slow"

# An editable install hides a file that the wheel lacks, so this runs the wheel by itself.
test-wheel:
	rm -rf build/lib build/wheel
	$(PYTHON) -m venv build/wheel
	build/wheel/bin/python -m pip install -q .
	cd build/wheel && bin/convopt verify ../../samples/tiny_resnet.onnx
	cd build/wheel && bin/convopt inspect ../../samples/tiny_resnet.onnx --html report.html
	cd build/wheel && bin/convopt export ../../samples/tiny_resnet.onnx --input-shape image=1,3,96,96 -o net

# The limit turns a hang under an emulator into a failure.
EMULATE := HOST_PYTHON=$(BIN)/python timeout 1800 tests/platforms/emulate
EMULATED_TESTS := -m pytest -q -p no:cacheprovider tests/platforms/test_this_platform.py

test-platforms: $(VENV)/installed
	$(MAKE) --jobs=2 --keep-going --output-sync test-cortex-a76 test-windows test-cortex-a72

test-windows: $(VENV)/installed
	$(EMULATE) windows $(EMULATED_TESTS) tests/platforms/test_windows.py tests/codegen \
		tests/algorithms/test_float.py tests/executors/test_determinism.py \
		tests/executors/test_service.py tests/test_writing.py

test-cortex-a76: $(VENV)/installed
	$(EMULATE) cortex-a76 $(EMULATED_TESTS) tests/platforms/test_macos.py

test-cortex-a72: $(VENV)/installed
	$(EMULATE) cortex-a72 $(EMULATED_TESTS) -k dot_product

lint: $(VENV)/installed-lint $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy --strict convopt passes cost_models

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
