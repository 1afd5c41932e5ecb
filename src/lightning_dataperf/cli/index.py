"""`dataperf index`."""

import sys
import time

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.util import arguments, folders
from lightning_dataperf.util.log import BadInput, count, duration, printable
from lightning_dataperf.video.input import classes, sources
from lightning_dataperf.video.input.catalogue import Catalogue
from lightning_dataperf.video.input.columns import ListFormat


def build(given: list[str], cache_dir: str | None, columns: str | None, path_pattern: str | None) -> int:
    """Exits with 1 if any row is bad. The others are indexed all the same."""
    code = 0
    try:
        arguments.require_extra("`dataperf index`", "av", "video")
        root = folders.cache_root(cache_dir)
        listings = [sources.read("SOURCE", source, ListFormat.checked(columns, path_pattern)) for source in given]
        labels = [classes.Labels(rows, classes.names_in(rows), "SOURCE") for rows in listings]
    except (ModuleNotFoundError, OSError, TypeError, ValueError) as error:
        flags = " Here those are `--path-pattern` and `--columns`." * ("`path_pattern`" in str(error))
        raise BadInput(f"{error}{flags}") from error
    for source, rows, own_labels in zip(given, listings, labels, strict=True):
        if not rows.names and not rows.faults:
            raise BadInput(f"{source} names no video. Give a file list, or a folder of videos.")
        began = time.perf_counter()
        found = Catalogue(rows, own_labels, None, root, progress=True)
        videos = [video for video in found.videos if video.fault is None]
        held = f"{count(len(videos), 'video')} with {sum(video.frames for video in videos):,} frames"
        work = f"{found.probed:,} probed in {duration(time.perf_counter() - began)}"
        print(printable(f"{source}: {held}; {work}. The index is in {root / indexes.VIDEO}."), *rows.notes, flush=True)
        if found.faults:
            print(f"{count(len(found.faults), 'bad row')}:", *found.fault_lines(), sep="\n  ", file=sys.stderr)
            code = 1
    return code
