#!/usr/bin/env bash
# Installs a wheel or a URL in a new environment outside the checkout, and trains a model there.
# The arguments are for `pip install`.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
"${PYTHON:-python3}" -m venv "$folder/venv"
"$folder/venv/bin/pip" install --quiet --no-compile "$@"
cp "$(dirname "$0")/../examples/train_language_model.py" "$folder"
cd "$folder"
timeout 900 venv/bin/python train_language_model.py --steps 4 --batch 2 | tee output
grep --quiet '^bytes donated: [1-9]' output
venv/bin/python -c 'import sys, torch_xla; assert torch_xla.__file__.startswith(sys.prefix)'
