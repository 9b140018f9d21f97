PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt
ENVOY_TESTS := tests/e2e/test_body_modes.py tests/e2e/test_wiring.py tests/deploy/test_behind_a_gateway.py

.PHONY: demo test test-envoys test-servers test-llm soak lint proto reference

demo: .venv/.demo
	$(BIN)/epp demo $(ARGS)

test: .venv/.dev
	$(BIN)/python -m tests.harness.tools kubernetes helm valkey prometheus linters
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# `make test` uses the Envoy that the gateways ship. These are the releases on either side of it.
test-envoys: .venv/.dev
	for version in 1.38 1.40; do \
		EPP_TEST_ENVOY=$$version $(BIN)/pytest -n 2 --dist loadfile $(ENVOY_TESTS) $(ARGS) || exit 1; done

test-servers: .venv/.dev
	$(BIN)/python -m tests.harness.tools kubernetes mlserver triton torchserve kserve
	$(BIN)/pytest -m servers $(ARGS)

test-llm: .venv/.dev
	$(BIN)/pytest -m llm -s $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiles each .proto to the descriptor set that is loaded at run time.
proto: .venv/.dev
	for file in $$(find epp -name '*.proto'); do \
		$(BIN)/python -m grpc_tools.protoc -I$$(dirname $$file) -o$${file%.proto}.binpb $$file || exit 1; done

reference: .venv/.dev
	$(BIN)/python -m epp.config.reference > docs/plugin-reference.md
	$(BIN)/python -m epp.config.api_reference > docs/plugin-api.md

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt uv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[demo]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[cel,demo,plot,tracing,valkey]' --group dev
	touch $@
