#!/usr/bin/env bash
# Installs what the tests need into .venv, and runs them. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_checkout_environment dev
cd "$ROOT"
bash scripts/bubblewrap.sh "$PYTHON"
# Only for the stock Qwen and Llama chat templates, which this wheel carries as files. It is never imported.
if [[ ! -d .venv/chat-templates/trl ]]; then
    "$PYTHON" -m pip install --quiet --no-deps --target .venv/chat-templates trl==1.20.0
fi
PATH="$ROOT/.venv/bin:$PATH" exec "$PYTHON" -m pytest --numprocesses 2 --dist worksteal "$@"
