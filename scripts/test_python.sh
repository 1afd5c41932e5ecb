#!/usr/bin/env bash
# `test_python.sh oldest` runs the quick tests on the oldest Python, torch and dependencies that pyproject.toml admits, and
# `test_python.sh newest` on Python 3.14, the newest torch and lhotse 2. It needs micromamba, for conda-forge's Pythons.
# Other arguments go to pytest.
source "$(dirname "$0")/environment.sh"
use_other_python "${1:-}"
left_out=""
if [ "$1" = oldest ]; then left_out="not RichProgressBar"; fi  # That Lightning's Rich bar fails by itself with today's Rich.
shift
run_pytest -m "not slow" -k "$left_out" "$@"
