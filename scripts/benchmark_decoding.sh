#!/usr/bin/env bash
# Sets up the library tier's environment, with DALI beside it, and benchmarks DecodeCache. Arguments go to the benchmark.
source "$(dirname "$0")/environment.sh"
install_debian_packages libgl1 libglib2.0-0
use_library_environment
dali="$project/.venv/dali"
[ -d "$dali" ] || pip install --quiet --target "$dali" "nvidia-dali-cuda130>=2.4"
DALI_FOLDER="$dali" exec python "$project/benchmarks/decoding.py" "$@"
