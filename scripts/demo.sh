#!/usr/bin/env bash
# Sets everything up and runs `dataperf demo`, with any arguments given.
source "$(dirname "$0")/environment.sh"
use_environment demo
exec dataperf demo "$@"
