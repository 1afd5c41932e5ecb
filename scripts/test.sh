#!/usr/bin/env bash
# Sets everything up and runs the quick tests. With --all it adds the slow ones. Other arguments go to pytest.
source "$(dirname "$0")/environment.sh"
use_environment dev
arguments=(-m "not slow")
for argument in "$@"; do
    if [ "$argument" = --all ]; then arguments[1]=""; else arguments+=("$argument"); fi
done
run_pytest "${arguments[@]}"
