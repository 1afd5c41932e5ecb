#!/usr/bin/env bash
# Sets everything up and runs the tests, with any arguments given to pytest.
source "$(dirname "$0")/environment.sh"
use_environment dev
cd "$project"
exec pytest "$@"
