#!/usr/bin/env bash
# bubblewrap.sh PYTHON: installs bubblewrap, which the sandbox needs, where that takes no password. It goes into that
# Python's environment, unless we are root. If nothing works, a run that needs the sandbox says what to do.
set -uo pipefail
[[ "$(uname)" == Linux ]] || exit 0
place="$("$1" -c 'import sys; print(sys.prefix)')/bubblewrap"

is_there() {
    PATH="$place/bin:$place/../bin:$PATH" bwrap --help 2>/dev/null | grep -q -e --size
}

from_apt_as_root() {
    [[ $EUID == 0 ]] && apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq bubblewrap
}

from_conda_forge() {
    local conda
    conda="$(command -v micromamba || command -v mamba || command -v conda)" &&
        "$conda" create --yes --quiet --prefix "$place" --override-channels --channel conda-forge bubblewrap
}

from_apt_unpacked() (
    cd "$(mktemp -d)" && trap 'rm -rf "$PWD"' EXIT && apt-get download -qq bubblewrap && dpkg -x bubblewrap*.deb . &&
        install -D usr/bin/bwrap "$place/bin/bwrap"
)

is_there || echo "Installing bubblewrap, for the sandbox." >&2
for way in from_apt_as_root from_conda_forge from_apt_unpacked; do
    is_there || "$way" >/dev/null 2>&1
done
exit 0
