#!/usr/bin/env bash
# Runs the CUDA tests and a short benchmark, and ends with a table to paste into a report. Arguments go to the benchmark.
# It uses your Python ($PYTHON, else python3), with no network, if that has what the package needs. Else it sets up .venv.
source "$(dirname "$0")/environment.sh"
python="${PYTHON:-python3}"
needed="charset_normalizer lightning msgspec numpy psutil threadpoolctl torch xxhash"
if ! missing="$("$python" -c 'import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))' $needed)" ||
    [ -n "$missing" ]; then
    echo "$python lacks ${missing:-what the package needs}, so this uses $project/.venv." >&2
    use_environment dev
    python=python
fi
PYTHONPATH="$project/src${PYTHONPATH:+:$PYTHONPATH}" exec "$python" "$project/benchmarks/gpu_check.py" "$@"
