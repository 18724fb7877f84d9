#!/usr/bin/env bash
# Serves the shop for runs that set recipe.env_url: run_env_server.sh [--data_dir FOLDER] [--host HOST] [--port PORT]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../../../scripts/environment.sh"
use_environment webshop
exec "$PYTHON" -P -m recipes.webshop.env.server "$@"
