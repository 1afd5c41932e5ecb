"""One of two jobs that index list.txt at once, on storage that is slow."""

import sys
import time
from pathlib import Path

from lightning_dataperf.cli.main import main
from lightning_dataperf.video.input import (
    probe,
)

inner = probe.probe
probe.probe = lambda path: (time.sleep(0.2), inner(path))[1]
Path(f"{sys.argv[1]}.ready").touch()
while len(list(Path().glob("*.ready"))) < 2:
    time.sleep(0.01)
sys.exit(main(["index", "list.txt"]))
