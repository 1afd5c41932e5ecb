#!/usr/bin/env bash
# Sets up a second environment of about 8 GB, and runs the tests on other people's libraries. Arguments go to pytest.
source "$(dirname "$0")/environment.sh"
install_debian_packages libgl1 libglib2.0-0  # For the OpenCV that Ultralytics installs.
use_library_environment
export PYTHONHASHSEED=0  # MONAI orders a batch's keys by their hashes, and runs are compared across processes.
run_pytest --dist=worksteal --override-ini testpaths=tests/libraries "$@"
