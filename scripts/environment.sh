# Sourced by the other scripts: makes a virtual environment if need be, installs the project in it, and activates it.
set -euo pipefail

project="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# use_environment EXTRA: .venv, with that extra.
use_environment() {
    activate "$project/.venv" "$1" "$project/scripts/constraints.txt" --editable "$project[$1]"
}

# A second environment, since torchvision and the libraries built on it need another torch.
use_library_environment() {
    local pins="$project/scripts/libraries.txt"
    activate "$project/.venv/libraries" libraries "$pins" --requirement "$pins" --editable "$project"
}

# activate FOLDER NAME PINS PIP_ARGUMENTS...: installs again whenever pyproject.toml or PINS has changed.
activate() {
    local venv="$1" stamp="$1/installed-$2" pins="$3" python="${PYTHON:-python3}"
    shift 3
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
            echo "Python 3.10 or later is needed. Set PYTHON to its path." >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    export PATH="$venv/bin:$PATH"
    if ! cat "$project/pyproject.toml" "$pins" | cmp -s - "$stamp"; then
        echo "Installing into $venv. The first time takes a few minutes." >&2
        pip install --quiet --constraint "$pins" torch
        pip install --quiet --constraint "$pins" "$@"
        cat "$project/pyproject.toml" "$pins" > "$stamp"
    fi
}

# install_debian_packages NAME...: those that are missing, as root on Debian or Ubuntu. Elsewhere it does nothing.
install_debian_packages() {
    if command -v apt-get > /dev/null && [ "$(id -u)" = 0 ] && ! dpkg --status "$@" > /dev/null 2>&1; then
        apt-get update --quiet
        apt-get install --quiet --yes --no-install-recommends "$@"
    fi
}

# run_pytest ARGUMENTS...: on up to four cores. Idle OpenMP threads would spin, and take the other processes' time.
run_pytest() {
    cd "$project"
    OMP_WAIT_POLICY=PASSIVE pytest --numprocesses=logical --maxprocesses=4 --dist=loadgroup "$@"
}
