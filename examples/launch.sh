#!/usr/bin/env bash
# What every example script runs: launch.sh RECIPE ALGORITHM [Hydra overrides]. Of two overrides, the later wins.
# $MORE_EXTRAS names what a script needs beyond its recipe.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
recipe="$1" algorithm="$2"
shift 2
use_environment "$recipe${MORE_EXTRAS:+,$MORE_EXTRAS}$(tracker_extras "$@")" "$(backend_extra "$@")"
# -P: a folder named agent_r1 or recipes where the user stands must not hide the installed package.
exec "$PYTHON" -P -m agent_r1.trainer.main_agent_ppo "recipe=$recipe" "algorithm=$algorithm" "$@"
