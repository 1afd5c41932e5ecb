#!/usr/bin/env bash
# Sets up the library tier's environment, with DALI beside it, and benchmarks DecodeCache on pictures and then on other
# media. Arguments go to the first benchmark alone, or after `media` to the second alone.
source "$(dirname "$0")/environment.sh"
install_debian_packages libgl1 libglib2.0-0 ffmpeg
use_library_environment
media=(python "$project/benchmarks/decoding_media.py")
if [ "${1:-}" = media ]; then exec "${media[@]}" "${@:2}"; fi
dali="$project/.venv/dali"
[ -d "$dali" ] || pip install --quiet --target "$dali" "nvidia-dali-cuda130>=2.4"
missed=0
DALI_FOLDER="$dali" python "$project/benchmarks/decoding.py" "$@" || missed=1
if [ $# -eq 0 ]; then "${media[@]}" || missed=1; fi
exit "$missed"
