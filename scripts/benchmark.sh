#!/usr/bin/env bash
# Sets everything up and runs the benchmarks, with any arguments given.
source "$(dirname "$0")/environment.sh"
use_environment benchmarks
exec python "$project/benchmarks/run.py" "$@"
