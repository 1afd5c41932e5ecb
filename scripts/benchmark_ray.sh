#!/usr/bin/env bash
# Sets up the library tier's environment, and benchmarks remote workers. It needs root. Arguments go to the benchmark.
source "$(dirname "$0")/environment.sh"
install_debian_packages libgl1 libglib2.0-0
use_library_environment
exec python "$project/benchmarks/remote.py" "$@"
