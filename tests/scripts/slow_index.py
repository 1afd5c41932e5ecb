"""One of two jobs that index list.txt at once. Neither reads a video before the other has claimed some too."""

import os
import sys
import time
from pathlib import Path

from lightning_dataperf.cli.main import main
from lightning_dataperf.video.input import probe


def together(path, real=probe.probe):
    Path(f"{sys.argv[1]}.ready").touch()
    while len(list(Path().glob("*.ready"))) < 2:
        time.sleep(0.01)
    return real(path)


os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # With a pool, one job could claim every task ahead.
probe.probe = together
sys.exit(main(["index", "list.txt"]))
