"""`dataperf report` and `dataperf compare`, for the folders of `StageReport.save`."""

import os
from pathlib import Path

from lightning_dataperf.cli import pages
from lightning_dataperf.stages import folder, page
from lightning_dataperf.stages.comparison import MIN_PCC, StageComparison
from lightning_dataperf.stages.report import StageReport
from lightning_dataperf.util.log import BadInput, printable


def find(run: str) -> Path | None:
    """A folder stands for the latest stages in it, unless it holds a run's report too."""
    path = Path(os.path.expanduser(run))
    if path.suffix.lower() == ".csv" and path.is_file() and not folder.find(path):
        raise BadInput(f"{run} is no saved attempt. Make one with `StageReport.from_csv(...).save(FOLDER)`.")
    if (found := folder.find(path)) or not path.is_dir() or any(path.glob("**/dataperf*.json")):
        return found
    inner = filter(None, map(folder.latest, path.iterdir()))
    return folder.latest(path) or max(inner, key=lambda each: (each / folder.NAME).stat().st_mtime, default=None)


def report(path: Path, html: str | None) -> int:
    attempt = StageReport.load(path)
    print(attempt)
    if html is not None:
        print(printable(f"Page: {pages.write(page.attempt(attempt), html or path / 'stages.html')}"))
    return 0


def compare(paths: list[Path], gate: bool, tolerance: float, min_pcc: float | None, html: str | None) -> int:
    attempts = list(map(StageReport.load, paths))
    names = [attempt.name for attempt in attempts]
    for attempt, path in zip(attempts, paths, strict=True):
        attempt.name = str(path) if names.count(attempt.name) > 1 else attempt.name
    compared = StageComparison(attempts, tolerance, MIN_PCC if min_pcc is None else min_pcc)
    print(compared)
    if html is not None:
        print(printable(f"Page: {pages.write(page.comparison(compared._whole), html)}"))
    for outcome in compared._whole.outcomes:
        if why := outcome.mismatches * (gate or min_pcc is not None) + outcome.unchecked * (min_pcc is not None):
            raise BadInput(f"{outcome.name} cannot be held against the first attempt. {' '.join(why)}")
    return int((gate and compared.regressed) or (min_pcc is not None and compared.first_drift is not None))
