#!/usr/bin/env bash
# What every example script runs: launch.sh RECIPE ALGORITHM [Hydra overrides]. Of two overrides, the later wins.
# $MORE_EXTRAS names what a script needs beyond its recipe.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
set -- "recipe=$1" "algorithm=$2" "${@:3}"
use_environment_for_run "$@"
if [[ " $* " == *recipe=mbpp\ * ]]; then
    bash "$ROOT/scripts/bubblewrap.sh" "$PYTHON"
fi
# -P: a folder named agent_r1 or recipes where the user stands must not hide the installed package.
exec "$PYTHON" -P -m agent_r1.trainer.main_agent_ppo "$@"
