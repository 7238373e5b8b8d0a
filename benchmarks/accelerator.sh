#!/usr/bin/env bash
# The core of the quick tests and the main rows of the benchmark, on JAX's default device, within ten minutes.
# Writes accelerator.md to the folder $OUT, by default this one. Arguments go to run.py.
set -uo pipefail
report=$(realpath "${OUT:-.}")/accelerator.md
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # several processes share the device

echo '```text' | tee "$report"
timeout -k 5 180 python -m pytest -q -n auto --maxprocesses 6 --tb=line \
  tests/core tests/scores/test_scores.py tests/study/test_coverage_study.py 2>&1 | tail -n 40 | tee -a "$report"
tests=$?
printf 'Exit status %d (124: out of time)\n```\n\n' "$tests" | tee -a "$report"

python benchmarks/run.py --seconds 0 --limit 150 --total $((580 - SECONDS)) "$@" \
  batch batch-lexsort single-default groups-1000 pvalues aps-1000 aps-sets nll-language miss-rate study large \
  regression aci conditional simulation-cold | tee -a "$report"
exit $(($? || tests))
