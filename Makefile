PYTHON ?= python3
BIN := .venv/bin
COMMA := ,
# PyTorch and MediaPipe are large, and only their own tests need them. CI runs those too.
EXTRAS ?= dev$(if $(CI),$(COMMA)distill$(COMMA)mediapipe)
INSTALLED = .venv/.installed-$(EXTRAS)
TEST_MODELS := .test-models
PEERS := $(foreach peer,opencv deepface face_recognition,.peers/$(peer)/.installed)
OPENCV_WHEELS := $(foreach wheel,gui-5 contrib-5 gui-4,.peers/cv2-$(wheel))
BENCH_DATA = $(or $(DATA),$(error set DATA to the directory of benchmark data sets))
# The tests start many Pythons, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-opencv test-bob test-lowest lint docs bundles bench bench-batch

demo: $(INSTALLED)
	$(BIN)/faceroute demo

# A test whose model could not be fetched is skipped; under CI=true it fails.
# Each file stays with one worker, which builds its fixtures once. Beside the other worker, BLAS threads would
# mostly wait for each other. ARGS goes to pytest.
test: $(INSTALLED)
	-$(BIN)/python tests/fetch_models.py $(TEST_MODELS)
	$(if $(findstring mediapipe,$(EXTRAS)),-$(BIN)/python tests/fetch_landmarker.py $(TEST_MODELS))
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# All OpenCV wheels install the same `cv2` package, so the last one installed replaces the one that setup.cfg requires.
test-opencv: $(INSTALLED) $(OPENCV_WHEELS:=/.installed)
	set -e; for wheel in $(abspath $(OPENCV_WHEELS)); do \
	  PYTHONPATH=$$wheel OMP_NUM_THREADS=1 $(BIN)/pytest tests/test_smoke.py tests/runtime/test_hog.py \
	    tests/bundle/test_released.py::test_a_bundle_decides_as_its_release_did \
	    tests/recognizers/test_paper_parts.py::test_pca_and_lda_agree_with_opencv; \
	done

# bob does not import under NumPy 2, so it has an environment of its own. Should it not import there, the tests would skip.
test-bob: .peers/bob/.installed
	.peers/bob/bin/python -c "import bob.bio.base"
	.peers/bob/bin/pytest tests/multimodal/test_bob.py

# The oldest versions that setup.cfg allows. Some have no wheels for the newest Pythons.
test-lowest: $(INSTALLED) .peers/lowest/.installed
	.peers/lowest/bin/pytest tests/test_smoke.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# Regenerates the Python, CLI and HTTP references. A test fails while they differ from the code.
docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

bundles: $(INSTALLED)
	$(BIN)/python -m benchmarks build-bundles $(BENCH_DATA)

# ARGS picks sections and sizes; ARGS=--help lists them.
bench: $(INSTALLED) $(PEERS)
	$(BIN)/python -m benchmarks speed $(BENCH_DATA) $(ARGS)

bench-batch: $(INSTALLED) .peers/opencv/.installed
	$(BIN)/python -m benchmarks batch $(BENCH_DATA) $(ARGS)

.peers/bob/.installed: tests/bob-pins.txt setup.cfg
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $< --editable .
	touch $@

.peers/lowest/.installed: setup.cfg
	$(PYTHON) -m venv --clear $(@D)
	sed -n '/^install_requires/,/^$$/{s/\[.*\]//;s/>=\([0-9.]*\)/==\1.*/p}' $< > $(@D)/lowest.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/lowest.txt --editable . pytest hypothesis jsonschema-rs
	touch $@

.peers/cv2-gui-5/.installed: WHEEL := opencv-python==5.1.0.95
.peers/cv2-contrib-5/.installed: WHEEL := opencv-contrib-python-headless==5.1.0.95
.peers/cv2-gui-4/.installed: WHEEL := opencv-python==4.10.0.84
$(OPENCV_WHEELS:=/.installed): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) $(WHEEL)
	touch $@

.peers/face_recognition/.installed: PEER_OPTIONS := --no-deps
.peers/%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet $(PEER_OPTIONS) --requirement $<
	touch $@

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
