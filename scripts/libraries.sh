#!/usr/bin/env bash
# Sets up a second environment of about 8 GB, and runs the tests on other people's libraries. Arguments go to pytest,
# in place of the tests of Ray and the kernels, which otherwise follow.
source "$(dirname "$0")/environment.sh"
install_debian_packages libgl1 libglib2.0-0 ffmpeg  # For the OpenCV that Ultralytics installs, and for torchcodec.
use_library_environment
export PYTHONHASHSEED=0  # MONAI orders a batch's keys by their hashes, and runs are compared across processes.
libraries=(--dist=worksteal --override-ini testpaths=tests/libraries)
if [ $# -gt 0 ]; then
    run_pytest "${libraries[@]}" "$@"
    exit
fi
run_pytest "${libraries[@]}" --ignore tests/libraries/test_ray.py
pytest tests/libraries/test_ray.py  # On one cluster, and in a process where no other library has imported Ray.

# The kernels, and then their exactness again on the earlier releases of Pillow, with every index checked.
run_pytest --dist=worksteal tests/kernels
for release in 11 12 13.0; do
    pillow="$project/.venv/libraries/pillow-$release"
    [ -d "$pillow" ] || pip install --quiet --no-deps --target "$pillow" "pillow==$release.*"
    NUMBA_BOUNDSCHECK=1 PYTHONPATH="$pillow" pytest tests/kernels/test_exact.py
done
