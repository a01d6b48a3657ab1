# Sourced by the other scripts.

# Makes the virtual environment in the folder $1, unless it is there, and activates it.
make_venv() {
    venv=$1
    if [ ! -x "$venv/bin/pip" ]; then
        python=${PYTHON:-$(command -v python3 || echo python)}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || python=${PYTHON:-python3.11}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "dojoc needs Python 3.11 or later. Set PYTHON to its path." >&2
            exit 1
        }
        "$python" -m venv "$venv"
    fi
    PATH=$PWD/$venv/bin:$PATH
}

# Passes its arguments to pip, unless they and pyproject.toml are as they were at an earlier time.
install_once() {
    stamp=$venv/installed-$({ cat pyproject.toml; echo "$PWD" "$@"; } | cksum | cut -d ' ' -f 1)
    if [ ! -e "$stamp" ]; then
        echo "Installing into $venv ..." >&2
        python -m pip install --quiet --disable-pip-version-check "$@"
        touch "$stamp"
    fi
}
