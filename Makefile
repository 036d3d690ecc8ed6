# Needs only Python 3.11 or later. All else is installed into .venv.
#
#   make run [LOGS=dir] [Q="question"]   answer a question about a folder of logs
#   make test                            run the tests
#   make test-slow                       run those that take many seconds each
#   make lint                            check style, types and layering
#   make test-browser                    test the console in the chromium that is on PATH
#   make test-install                    install the last commit from a wheel and from git, and run it
#   make test-mcp                        run MCP's conformance suite, with the Node 22 that is on PATH
#   make a2a-fixture                     serve an app for A2A's test kit
#   make test-random                     drive the router's core through 20,000 random runs
#   make mutants                         remove each rule in the simulator, and fail unless a check notices
#   make simulate [SEEDS=0:1000]         the same, and then the simulator's long batch
#   make chaos [CHAOS='--seed 2']        2,000 runs on a three-node cluster, under 103 faults
#   make chaos-short                     the same in small, with one fault of each kind
#   make deploy-local [APP=dir]          deploy as processes; also deploy-compose, and deploy-kubernetes IMAGE=...
#   make test-deploy                     validate deploy/'s files, and scale and hurt its local topology
#   make schemas                         write schemas/json again, after a change to a message or an event
#   make diagrams                        draw the state diagrams of docs/architecture.md again
#   make record-store                    record a store in tests/stores, after a change to what is stored
#   make measure                         take the other figures of docs/performance.md
#   make bench [SERVERS=dir] [ONLY=...]  measure speed beside other frameworks; see docs/performance.md
#   make bench-page                      write those results into docs/performance.md
#   make test-retention                  have retention remove 1,000 runs
#   make soak                            watch memory, consumers and storage for ten minutes
#   make real-model [DATA=dir]           drive five examples with a real local model; with DATA, score it
#   make install                         only install, with the development tools

PYTHON ?= python3
LOGS ?= examples/logsearch/sample
Q ?= When did the "connection refused" errors start, and where?

# Q and LOGS are the user's text, so neither make nor the shell may expand them. Make would do so
# in exporting them, so recipes get unexpanded copies through the environment.
unexport Q LOGS
MAKEOVERRIDES :=
export RUN_QUESTION := $(value Q)
export RUN_LOGS := $(value LOGS)

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e
# An --input value is read as JSON where it can be, so a folder named 2024 has to be quoted.
AS_JSON := import json, os; print(json.dumps(os.path.expanduser(os.environ["RUN_LOGS"])))

.PHONY: deploy-local deploy-compose deploy-kubernetes test-deploy
.PHONY: test-mcp a2a-fixture soak test-retention run test test-slow lint test-install test-random mutants simulate chaos chaos-short schemas diagrams record-store measure bench bench-page bench-install real-model install
.NOTPARALLEL:

run: .venv/installed-run
	@$(BIN)/planbus run --app examples/logsearch/app.py \
		--input "root=$$($(BIN)/python -c '$(AS_JSON)')" -- "$$RUN_QUESTION"

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile planbus again.
test: MARKS := not slow
test-slow: MARKS := slow
test test-slow: install
	@$(BIN)/python -m compileall -q schemas bus services
	$(BIN)/pytest -n 4 -m "$(MARKS)"

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: test-browser
test-browser: install
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt playwright
	$(BIN)/pytest tests/console/browser

test-install: install
	bash tests/install/check.sh

test-random: install
	PLANBUS_SEEDS=0:20000 $(BIN)/pytest -n 2 --timeout 0 tests/router/test_random_runs.py
	INSIGHT_SEEDS=500 $(BIN)/pytest tests/insight/test_random_logs.py

mutants: install
	$(BIN)/python tests/simulator mutants

simulate: mutants
	$(BIN)/python tests/simulator run "$${SEEDS:-0:1000}"

chaos-short: CHAOS = --runs 34 --faults 17 --longest 2 --seconds 600
chaos chaos-short: install
	@$(BIN)/python -m compileall -q schemas bus services
	PYTHONPATH=tests $(BIN)/python -m chaos $(CHAOS)

deploy-local deploy-compose: deploy-%: install
	@exec $(BIN)/python deploy/deploy.py $* -- "$${APP:-deploy/sample}"

deploy-kubernetes: install
	@exec $(BIN)/python deploy/deploy.py kubernetes \
		--image "$${IMAGE:?name the repository to push to, as IMAGE=registry.example/app}" -- "$${APP:-deploy/sample}"

test-deploy: install
	$(BIN)/pytest tests/deploy/check_tools.py tests/deploy/check_local.py

schemas: install
	$(BIN)/planbus schema --out schemas/json

diagrams: install
	$(BIN)/python tests/manual/diagrams.py

record-store: install
	PYTHONPATH=tests $(BIN)/python -m stores.record

measure: install
	@$(BIN)/python -m compileall -q schemas bus services
	$(BIN)/python benchmarks/takeover.py
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/logsearch_memory.py
	$(BIN)/python benchmarks/world_size.py
	$(BIN)/python benchmarks/mcp_pools.py
	$(BIN)/python benchmarks/parked.py
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/fairness.py
	$(BIN)/python benchmarks/ledger_memory.py
	$(BIN)/python benchmarks/listing.py
	$(BIN)/python benchmarks/overload.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/speed/planbus_peer.py growth
	$(BIN)/python benchmarks/speed/planbus_peer.py growth --stored 100000

soak: install
	$(BIN)/python benchmarks/soak.py

test-retention: install
	PLANBUS_RETENTION_RUNS=1000 $(BIN)/pytest --timeout 0 tests/operation/test_retention.py -k finished_runs_go

# Without compileall, the start-up times could include compiling planbus.
bench: install bench-install
	@$(BIN)/python -m compileall -q schemas bus services benchmarks/speed
	@$(BIN)/python benchmarks/speed/run.py --servers "$$SERVERS" --only "$$ONLY" --skip "$$SKIP" --passes "$${PASSES:-3}"

bench-page: install
	$(BIN)/python benchmarks/speed/report.py --page docs/performance.md

bench-install: .peers/installed .peers/installed-restate

# Without npm, `make bench` looks for restate-server in SERVERS and on PATH.
.peers/installed-restate: benchmarks/speed/requirements.txt | .peers/installed
	@if command -v npm >/dev/null; then \
		npm install --silent --ignore-scripts --no-audit --no-fund --no-save --prefix .peers \
			$$(sed -n 's/^# npm: //p' $<) && touch $@; fi

.peers/installed: benchmarks/speed/requirements.txt | $(BIN)/pip
	@echo "Installing the benchmark's peers into .peers" >&2
	@$(BIN)/python -m venv .peers
	@.peers/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

test-mcp: install
	$(BIN)/python tests/gateways/conformance/serve.py mcp

a2a-fixture: install
	$(BIN)/python tests/gateways/conformance/serve.py a2a

real-model: install
	$(BIN)/python benchmarks/model/prove.py --model "$$MODEL" --data "$$DATA"

install: .venv/installed-dev

.venv/installed-run: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing planbus into .venv" >&2
	@$(INSTALL) ".[embedded]"
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing planbus and its development tools into .venv" >&2
	@$(INSTALL) ".[all,dev]"
	@touch $@ .venv/installed-run

# pip comes last in a new venv, so one that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "planbus needs Python 3.11 or later, but $(PYTHON) is $$($(PYTHON) -V 2>/dev/null || echo missing)." \
			"Name another one: make $(or $(MAKECMDGOALS),run) PYTHON=python3.11" >&2; exit 1; }
	@$(PYTHON) -m venv .venv
