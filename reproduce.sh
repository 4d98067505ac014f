#!/usr/bin/env bash
# bash reproduce.sh          with a CUDA GPU, the paper's 44 runs; without, a demo of a minute or two
# bash reproduce.sh test     the reference checks, on a CPU
# bash reproduce.sh --help   the other experiments, the report, the figures and the benchmark
#
# Needs Python 3.15 or later. The first call installs PyTorch into .venv (up to 6 GB), unless
# PYTHON names an interpreter that has the packages. Results go to runs/ in the current folder.
set -e
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }
# False once the Python that made .venv is gone, or has become another version.
works() { "$PYTHON" -c 'import psutil' 2>/dev/null; }

if [ -z "${PYTHON:-}" ]; then
    PYTHON=$here/.venv/bin/python
    # The copy is made last, so an interrupted or outdated install is done again.
    if ! cmp -s "$here/pyproject.toml" "$here/.venv/installed.toml" || ! works; then
        base=python3
        is_recent "$base" || base=python3.15
        if ! is_recent "$base"; then
            echo "error: found no Python 3.15 or later; install one, or set PYTHON" >&2
            exit 1
        fi
        echo "Installing into $here/.venv; this takes a few minutes, once." >&2
        is_recent "$PYTHON" || rm -rf "$here/.venv"
        "$base" -m venv "$here/.venv" >&2
        (cd "$here" && "$PYTHON" -m pip install --quiet --editable '.[dev]' >&2)
        cp "$here/pyproject.toml" "$here/.venv/installed.toml"
    fi
elif ! is_recent "$PYTHON"; then
    echo "error: PYTHON is $PYTHON, which does not start Python 3.15 or later" >&2
    exit 1
fi

if [ "${1:-}" = test ]; then
    shift
    exec "$PYTHON" -m pytest "$here/tests" "$@"
fi
# -P keeps a train.py in the current folder from being taken for ours.
PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -P -m study "$@"
