"""Saving a report under a name that no other run has."""

import itertools
import json
import os
from pathlib import Path

from lightning_dataperf.report.schema import Report
from lightning_dataperf.util import folders


def claim(folder: str) -> str:
    """Take `dataperf.json` in `folder`, or the first free one of `dataperf-1.json`, `dataperf-2.json` and so on."""
    for number in itertools.count():
        name = f"dataperf-{number}.json" if number else "dataperf.json"
        if is_url(folder):
            import fsspec

            path = f"{folder.rstrip('/')}/{name}"
            filesystem, inner_path = fsspec.core.url_to_fs(path)
            if filesystem.exists(inner_path):
                continue
        else:
            path = os.path.abspath(os.path.join(os.path.expanduser(folder), name))
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            try:
                Path(path).touch(exist_ok=False)
            except FileExistsError:
                continue
        save(Report(), path)
        return path
    raise AssertionError("unreachable")


def for_rank(path: str, rank: int) -> str:
    return f"{path.removesuffix('.json')}.rank{rank}.json" if rank else path


def save(report: Report, path: str) -> None:
    text = json.dumps(report.to_dict(), indent=2) + "\n"
    if is_url(path):
        import fsspec

        with fsspec.open(path, "w") as file:
            file.write(text)
        return
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with folders.replacing(Path(path)) as file:
        file.write(text.encode())


def is_url(path: str) -> bool:
    return "://" in path
