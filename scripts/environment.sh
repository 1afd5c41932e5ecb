# Sourced by the other scripts: makes .venv if need be, installs the project with one extra, and activates it.
set -euo pipefail

project="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

use_environment() {
    local extra="$1" python="${PYTHON:-python3}" venv="$project/.venv"
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
            echo "Python 3.10 or later is needed. Set PYTHON to its path." >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    export PATH="$venv/bin:$PATH"
    local stamp="$venv/installed-$extra" pins="$project/scripts/constraints.txt"
    if ! cat "$project/pyproject.toml" "$pins" | cmp -s - "$stamp"; then
        echo "Installing into $venv. The first time takes a few minutes." >&2
        pip install --quiet --constraint "$pins" torch
        pip install --quiet --constraint "$pins" --editable "$project[$extra]"
        cat "$project/pyproject.toml" "$pins" > "$stamp"
    fi
}
