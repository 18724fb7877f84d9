# Sourced. `use_environment EXTRA` sets $ROOT to the checkout, and $PYTHON to a Python that has agent_r1[EXTRA]:
# the active one if agent_r1 is installed there, else that of .venv in the checkout, which is built or updated as needed.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

use_environment() {
    for PYTHON in python python3; do
        # -P: a checkout in the current folder is not an installation.
        if "$PYTHON" -P -c 'import importlib.metadata as m; m.version("agent_r1")' 2>/dev/null; then
            return
        fi
    done
    use_checkout_environment "$1"
}

use_checkout_environment() {
    local extra="$1" venv="$ROOT/.venv"
    local stamp="$venv/.installed-$extra" wanted
    PYTHON="$venv/bin/python"
    wanted="$ROOT $(cat "$ROOT"/{pyproject.toml,setup.py,constraints.txt} "$ROOT"/recipes/*/requirements.txt | cksum)"
    if [[ -x "$PYTHON" && -f "$stamp" && "$(<"$stamp")" == "$wanted" ]]; then
        return
    fi
    echo "Installing agent_r1[$extra] into $venv. This happens once, and takes a few minutes." >&2
    if ! "$PYTHON" -m pip --version >/dev/null 2>&1; then
        local base
        base="$(find_python)"
        "$base" -m venv --clear "$venv"
    fi
    "$PYTHON" -m pip install --quiet --constraint "$ROOT/constraints.txt" --editable "$ROOT[$extra]" >&2
    echo "$wanted" >"$stamp"
}

find_python() {
    local candidate
    for candidate in python3 python python3.13 python3.12 python3.11; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Error: agent_r1 needs Python 3.11 or later on the PATH." >&2
    return 1
}
