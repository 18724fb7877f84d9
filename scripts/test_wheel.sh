#!/usr/bin/env bash
# Installs the working tree from a wheel and from a git URL, and tests each copy outside the checkout.
# Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_environment dev
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH AGENT_R1_RECIPES "${!GIT_@}"
pip=("$PYTHON" -m pip --quiet --disable-pip-version-check)
libraries="$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"

# A copy, since a build in the checkout would take in what earlier builds left in build/ and the egg-info.
mkdir "$scratch/source"
git -C "$ROOT" ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
    [[ ! -e "$ROOT/$file" ]] || printf '%s\0' "$file"
done | tar -C "$ROOT" --null --files-from - -cf - | tar -C "$scratch/source" -xf -
cd "$scratch/source"
git init --quiet
git add .
git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit --quiet --message "Copy"
mkdir "$scratch/tests"
cp tests/installed/check_installation.py tests/helpers/tiny.py "$scratch/tests"
git ls-files agent_r1 recipes >"$scratch/tests/tracked.txt"
cd "$scratch/tests"
"${pip[@]}" wheel --no-deps --wheel-dir "$scratch/dist" "$scratch/source"

# install NAME REQUIREMENT
install() {
    "$PYTHON" -m venv --without-pip "$scratch/$1"
    "${pip[@]}" --python "$scratch/$1/bin/python" install --no-deps "$2"
    # Lends it torch and the rest. Python runs no .pth file in a folder added so, and thus not the editable install's.
    echo "$libraries" >"$(echo "$scratch/$1"/lib/python*/site-packages)/libraries.pth"
}

install wheel "$scratch"/dist/agent_r1-*.whl
install git "git+file://$scratch/source"
rm -rf "$scratch/source"
for name in wheel git; do
    echo "Testing the installation from $name"
    PATH="$scratch/$name/bin:$PATH" python -m pytest --basetemp "$scratch/tmp" check_installation.py "$@"
done
