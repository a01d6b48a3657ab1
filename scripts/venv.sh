# Sourced by the other scripts. Makes the virtual environment .venv, unless it is up to date, and activates it.
# Usage: use_venv PIP_ARGUMENT...

use_venv() {
    if [ ! -x .venv/bin/pip ]; then
        python=${PYTHON:-$(command -v python3 || echo python)}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || python=${PYTHON:-python3.11}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "dojoc needs Python 3.11 or later. Set PYTHON to its path." >&2
            exit 1
        }
        "$python" -m venv .venv
    fi
    PATH=$PWD/.venv/bin:$PATH
    stamp=.venv/installed-$({ cat pyproject.toml; echo "$PWD" "$@"; } | cksum | cut -d ' ' -f 1)
    if [ ! -e "$stamp" ]; then
        echo "Installing into .venv ..." >&2
        python -m pip install --quiet --disable-pip-version-check "$@"
        touch "$stamp"
    fi
}
