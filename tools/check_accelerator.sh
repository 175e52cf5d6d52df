#!/usr/bin/env bash
# Builds torch-pjrt against the installed torch, tries it on this host's GPU, and writes
# build/accelerator/report.md. It uses no network, and each part stops within eight minutes.
#
#   tools/check_accelerator.sh [PART...]
#
# The Python on PATH, or $PYTHON, needs torch, scikit-build-core, cmake, ninja, pytest with its
# timeout and xdist plugins, expecttest, transformers, the CUDA plugin, and xla-cpu-pjrt for
# its header.
set -uo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
export PJRT_DEVICE=${PJRT_DEVICE:-CUDA}
FOLDER=build/accelerator
PARTS=(build doctor training ops conformance ranks decoder resnet50 bert gpt2 llama)
PYTEST=(-m pytest -q --numprocesses "${WORKERS:-4}")

arguments_of() {
  case $1 in
    build) arguments=(-m pip install --no-index --no-build-isolation --no-deps .) ;;
    doctor) arguments=(-m torch_pjrt doctor) ;;
    training) arguments=("${PYTEST[@]}" tests/test_{training,optimizers,donation,errors,compile}.py) ;;
    ops) arguments=("${PYTEST[@]}" tests/test_{ops,views,random,attention,control_flow}.py) ;;
    conformance) arguments=("${PYTEST[@]}" tests/conformance -k test_samples) ;;
    ranks) arguments=(-m pytest -q tests/distributed/test_{collectives,ddp}.py) ;;
    decoder | resnet50 | bert | gpt2 | llama) read -ra more <<< "${BENCHMARK_OPTIONS:-}"
      arguments=(benchmarks/accelerator.py "$1" "${more[@]}") ;;
    *) echo "expected parts among ${PARTS[*]}, got $1" >&2; exit 2 ;;
  esac
}

mkdir -p "$FOLDER"
status=0
[ $# -gt 0 ] || set -- "${PARTS[@]}"
for part in "$@"; do
  arguments_of "$part"
  SECONDS=0
  timeout --kill-after=10 460 "$PYTHON" "${arguments[@]}" 2>&1 | tee "$FOLDER/$part.log"
  case ${PIPESTATUS[0]} in
    0) outcome=passed ;;
    124 | 137) outcome="ran out of time" status=1 ;;
    *) outcome=failed status=1 ;;
  esac
  printf '## %s: %s, in %d s\n\n```\n%s\n```\n\n' "$part" "$outcome" $SECONDS \
    "$(tail -n 60 "$FOLDER/$part.log")" > "$FOLDER/$part.md"
done

# Parts that were run earlier stay in the report.
{
  printf '# torch-pjrt on %s\n\n' "$PJRT_DEVICE"
  nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader 2> /dev/null
  "$PYTHON" -c 'import torch; print("torch", torch.__version__, end="\n\n")'
  for part in "${PARTS[@]}"; do
    cat "$FOLDER/$part.md" 2> /dev/null || printf '## %s: not run\n\n' "$part"
  done
} > "$FOLDER/report.md"
echo "The report is $FOLDER/report.md"
exit $status
