#!/usr/bin/env bash
# Installs the committed tree outside the checkout, from a wheel and from a git URL, and runs a goal with each.
set -euo pipefail
repo=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset NATS_URL PLANBUS_HOME PLANBUS_NAMESPACE PLANBUS_NATS_SERVER PYTHONPATH

git clone --quiet "$repo" source
"$repo/.venv/bin/python" -m build --no-isolation --outdir dist source >build.log
cp -r source/examples/logsearch example
cp source/constraints.txt .
rm -rf source
expected=$(find example/sample -type f -exec zcat -f {} + | grep -a -c -i -F "connection refused")

# pip 23 takes a named requirement only from a URL that has a host.
for source in "$(echo "$work"/dist/*.whl)[embedded]" "planbus[embedded] @ git+file://localhost$repo"; do
  "$repo/.venv/bin/python" -m venv --clear env
  env/bin/pip install --quiet -c constraints.txt "$source"
  # With this PATH, the server can only be the one that the extra installed.
  PATH=/nonexistent env/bin/planbus run '"connection refused"' --app example/app.py --input root=example/sample \
    --json >report.json 2>progress.log || { cat progress.log; exit 1; }
  total=$(env/bin/python -c 'import json; print(json.load(open("report.json"))["answer"]["total"])')
  [ "$total" = "$expected" ] || { echo "From $source: counted $total lines, and grep $expected."; exit 1; }
  echo "Installed from $source: counted $total lines, as grep does."
done
