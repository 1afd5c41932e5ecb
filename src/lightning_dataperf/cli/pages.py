"""`--html`."""

import os
from pathlib import Path

from lightning_dataperf.util.log import BadInput, describe


def write(page: str, path: str | Path) -> Path:
    target = Path(os.path.expanduser(path))
    if target.is_dir() or target.suffix.lower() in (".json", ".csv", ".npz"):
        raise BadInput(
            f"--html: {target} is {'a folder' if target.is_dir() else 'no page'}. Name a file, such as run.html."
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"--html: cannot write {target} ({describe(error)}). Name another file.") from error
    return target
