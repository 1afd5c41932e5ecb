# Sourced by the other scripts: makes a virtual environment if need be, installs the project in it, and activates it.
set -euo pipefail

project="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
# Found now, since each environment that is activated puts its own Python first on the PATH.
base_python="${PYTHON:-$(command -v python3 || echo python3)}"
install=(pip install --quiet)

# use_environment EXTRA: .venv, with that extra.
use_environment() {
    activate "$project/.venv" "$1" "$project/scripts/constraints.txt" --editable "$project[$1]"
}

# A second environment, since torchvision and the libraries built on it need another torch.
use_library_environment() {
    local pins="$project/scripts/libraries.txt"
    activate "$project/.venv/libraries" libraries "$pins" --requirement "$pins" --editable "$project"
}

# use_other_python oldest|newest: in .venv/oldest or .venv/newest. Python and the oldest torch come from conda-forge, and the
# newest torch from PyPI, as it does for users.
use_other_python() {
    local folder="$project/.venv/$1" pins="$project/.venv/$1.txt" from_conda
    local install=("$folder/bin/uv" pip install --quiet --compile-bytecode --python "$folder/bin/python")
    mkdir -p "$project/.venv"
    case "$1" in
        oldest)
            floors | grep -v ^torch > "$pins"
            from_conda=("python=$(sed -nE 's/^requires-python = ">=(.*)"/\1/p' "$project/pyproject.toml")")
            from_conda+=("$(floors | sed -nE 's/^torch(==.*)/pytorch\1=cpu*/p')")
            ;;
        newest)
            grep lightning "$project/scripts/constraints.txt" | cat - "$project/scripts/lhotse2.txt" > "$pins"
            from_conda=(python=3.14 python-gil)
            ;;
        *) echo "Say which Python: oldest or newest." >&2 && exit 2 ;;
    esac
    if [ "$(cat "$folder/from-conda" 2> /dev/null)" != "${from_conda[*]}" ]; then
        command -v micromamba > /dev/null || { echo "This needs micromamba: see mamba.readthedocs.io." >&2 && exit 1; }
        rm -rf "$folder"
        micromamba create --yes --quiet --prefix "$folder" --channel conda-forge pip "${from_conda[@]}"
        echo "${from_conda[*]}" > "$folder/from-conda"
    fi
    [ -x "$folder/bin/uv" ] || "$folder/bin/pip" install --quiet uv
    # The tests' own libraries ask for later releases of some of the pinned packages, so the exact pins come last.
    grep -v "^fsspec\|^tqdm" "$pins" | sed -E 's/==[0-9.]+$/&.*/' > "$folder/series.txt"
    if [ "$1" = oldest ]; then echo "transformers<5" >> "$folder/series.txt"; fi  # Later ones refuse that torch.
    activate "$folder" dev "$folder/series.txt" --editable "$project[dev]"
    "${install[@]}" --no-deps --requirement "$pins"
}

# The lowest version of each package that users install, as pins.
floors() {
    sed -nE '/^dependencies/,/^]/p; /^(speech|video|video-cuda13) =/p' "$project/pyproject.toml" |
        grep -oE '[a-z0-9-]+>=[0-9.]+' | sed -E 's/>=/==/; s/^lightning(.*)/&\npytorch-&/'
}

# activate FOLDER NAME PINS PIP_ARGUMENTS...: installs again whenever pyproject.toml or PINS has changed.
activate() {
    local venv="$1" stamp="$1/installed-$2" pins="$3"
    shift 3
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "$base_python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
            echo "Python 3.10 or later is needed. Set PYTHON to its path." >&2
            exit 1
        fi
        "$base_python" -m venv "$venv"
    fi
    export PATH="$venv/bin:$PATH"
    if ! cat "$project/pyproject.toml" "$pins" | cmp -s - "$stamp"; then
        echo "Installing into $venv. The first time takes a few minutes." >&2
        "${install[@]}" --constraint "$pins" torch
        "${install[@]}" --constraint "$pins" "$@"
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
