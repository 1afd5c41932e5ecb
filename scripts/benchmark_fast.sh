#!/usr/bin/env bash
# Sets up the library tier's environment, with the peers beside it, and benchmarks FastLoading. Arguments go to the benchmark.
source "$(dirname "$0")/environment.sh"
install_debian_packages libgl1 libglib2.0-0
use_library_environment
dali="$project/.venv/dali" turboloader="$project/.venv/turboloader"
[ -d "$dali" ] || pip install --quiet --target "$dali" "nvidia-dali-cuda130>=2.4"
[ -d "$turboloader" ] || pip install --quiet --no-deps --target "$turboloader" "turboloader==2.39.*"
PEERS_PATH="$dali:$turboloader" exec python "$project/benchmarks/fast.py" "$@"
