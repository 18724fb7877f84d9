#!/usr/bin/env bash
# spacy_model.sh [PYTHON]: installs spaCy's en_core_web_sm, which WebShop's score needs and which is not on PyPI.
set -euo pipefail
python="${1:-python}"
if "$python" -c 'import importlib.util as u, sys; sys.exit(u.find_spec("en_core_web_sm") is None)'; then
    exit 0
fi
site="$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
echo "Installing spaCy's model en_core_web_sm into $site." >&2
if command -v micromamba >/dev/null; then
    # Beside its target, so that the move is a rename and an interrupted run leaves no half of a model.
    scratch="$(mktemp -d "$site/.spacy-model.XXXXXX")"
    trap 'rm -rf "$scratch"' EXIT
    if micromamba create --yes --quiet --no-deps --always-copy --prefix "$scratch/env" \
        --override-channels --channel conda-forge 'spacy-model-en_core_web_sm=3.8' >&2; then
        package="$(find "$scratch/env" -type d -name en_core_web_sm -print -quit)"
        rm -rf "$site"/en_core_web_sm-*.dist-info
        mv "$package"-*.dist-info "$package" "$site"
        exit 0
    fi
fi
"$python" -m spacy download en_core_web_sm >&2
