#!/usr/bin/env bash
# Installs agent frameworks, environment libraries and a notebook's kernel into .venv-frameworks, and trains with each.
# Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_checkout_environment test frameworks
cd "$ROOT"
if command -v npm >/dev/null && [[ ! -d .venv-frameworks/node_modules/openai ]]; then
    npm install --silent --no-audit --no-fund --prefix .venv-frameworks openai@6
fi
PATH="$ROOT/.venv-frameworks/bin:$PATH" exec "$PYTHON" -m pytest --numprocesses 2 tests/frameworks "$@"
