"""`dataperf report` and `dataperf compare`, for saved reports and for the folders of `StageReport.save`."""

import os
from pathlib import Path
from typing import NamedTuple

from lightning_dataperf.report import files
from lightning_dataperf.report.diagnosis import comparison, ranks
from lightning_dataperf.report.render import page, text
from lightning_dataperf.report.schema import Report
from lightning_dataperf.stages import page as stage_page
from lightning_dataperf.stages import storage
from lightning_dataperf.stages.comparison import MIN_PCC, StageComparison
from lightning_dataperf.stages.report import StageReport
from lightning_dataperf.util.log import BadInput, count, describe, printable

_MAX_RANK_FILES = 65_536


class _SavedRun(NamedTuple):
    """An opened report, with notes on how it was found."""

    path: str
    report: Report
    notes: list[str]


def report(run: str | None, html: str | None) -> int:
    if run is None:
        if not html:
            raise BadInput("report needs RUN: a dataperf.json, its log folder, or a folder of saved stages.")
        run, html = html, ""  # `--html RUN`.
    if folder := _find_stages(run):
        return _report_stages(folder, html)
    saved = _open(run)
    if html is None:
        print(text.whole(saved.report, saved.path, saved.notes))
        return 0
    beside = Path(os.path.basename(saved.path) if "://" in saved.path else saved.path).with_suffix(".html")
    target = _write_page(page.page(saved.report, saved.path, saved.notes), html or beside)
    print(text.summary(saved.report, saved.path, {}, saved.notes), printable(f"Page: {target}"), sep="\n  ")
    return 0


def compare(runs: list[str], strict: bool, tolerance: float, min_pcc: float | None, html: str | None) -> int:
    """`strict` is `--fail-on-regression`."""
    if len(runs) < 2:
        raise BadInput("compare needs two runs or more: the baseline first, then the runs to compare with it.")
    found = list(map(_find_stages, runs))
    if all(found):
        return _compare_stages(list(filter(None, found)), strict, tolerance, min_pcc, html)
    if any(found) or min_pcc is not None or html is not None:
        run = runs[found.index(None)]
        why = "as the others do" if any(found) else "which --min-pcc and --html are for"
        fault = f"holds no saved stages, {why}" if os.path.exists(os.path.expanduser(run)) else "does not exist"
        raise BadInput(f"{run} {fault}. Name a folder with a stages.json.")
    return _compare_reports(runs, strict, tolerance)


def _compare_reports(runs: list[str], strict: bool, tolerance: float) -> int:
    saved = list(map(_open, runs))
    names = [f"run {number}" for number in range(1, len(saved) + 1)]
    notes = []
    for name, each in zip(names, saved, strict=True):
        notes += _describe(name, each, saved[0], strict)
    rows = comparison.compare([each.report for each in saved], tolerance)
    worse = comparison.regressions(rows)
    notes += ["", f"A change is marked if it exceeds both the noise within the runs and {tolerance:.0%} of a step."]
    notes += [f"Regression: {label}, in {names[number]}." for label, number in worse] or ["No regression."]
    print(text.comparison(names, rows, notes))
    return int(strict and bool(worse))


def _describe(name: str, saved: _SavedRun, baseline: _SavedRun, strict: bool) -> list[str]:
    report, base = saved.report, baseline.report
    ours, theirs = ({loop for loop, timed in each.loops.items() if timed.steps} for each in (report, base))
    if not ours:
        raise BadInput(f"{saved.path} has no completed step, so there is nothing to compare. Repeat that run.")
    if not ours & theirs or (strict and theirs - ours):
        lacking = ", ".join(sorted(theirs - ours))
        raise BadInput(f"{saved.path} lacks the baseline's loop ({lacking}). Compare runs of the same loops.")
    if strict and report.status in ("failed", "unmeasured"):
        raise BadInput(f"{saved.path} is of a run that ended as `{report.status}`, so it cannot pass. Repeat that run.")
    first = report.findings[0] if report.findings else None
    notes = [f"{name}: {saved.path}" + (f": {first.code} {first.where or ''}".rstrip() if first else "")]
    notes += [f"  {note}" for note in saved.notes]
    if report.status != "finished":
        notes.append(f"  Its status is `{report.status}`.")
    for what, now, then in (("ranks", report.world_size, base.world_size), ("clock", report.clock, base.clock)):
        if now != then:
            notes.append(f"  It differs from run 1 in its {what}: {now} against {then}.")
    return notes


def _open(run: str) -> _SavedRun:
    paths = files.find(run)
    path, notes = paths[0], []
    if len(paths) > 1:
        notes.append(f"This is the latest of {count(len(paths), 'report')} in {run}. Name a file to see another.")
    opened = files.load(path)
    if opened.rank == 0 and opened.ranks and (opened.status != "finished" or len(opened.ranks) < opened.world_size):
        # Rank 0's last save may lack results of other ranks, so read their own files.
        known = {rank.rank: rank for rank in opened.ranks}
        for number in range(1, min(opened.world_size, _MAX_RANK_FILES)):
            if files.exists(other := files.for_rank(path, number)):
                known |= {rank.rank: rank for rank in files.load(other).ranks}
        opened = ranks.across(opened, list(known.values()))
    return _SavedRun(path, opened, notes)


def _find_stages(run: str) -> Path | None:
    """The saved stages that `run` names. For a log folder with no run report, its latest ones."""
    path = Path(os.path.expanduser(run))
    if path.suffix.lower() == ".csv" and path.is_file() and not storage.find(path):
        raise BadInput(f"{run} is no saved attempt. Make one with `StageReport.from_csv(...).save(FOLDER)`.")
    if (found := storage.find(path)) or not path.is_dir() or any(path.glob("**/dataperf*.json")):
        return found
    inner = filter(None, map(storage.latest, path.iterdir()))
    return storage.latest(path) or max(inner, key=lambda each: (each / storage.NAME).stat().st_mtime, default=None)


def _report_stages(path: Path, html: str | None) -> int:
    attempt = StageReport.load(path)
    print(attempt)
    if html is not None:
        print(printable(f"Page: {_write_page(stage_page.attempt(attempt), html or path / 'stages.html')}"))
    return 0


def _compare_stages(paths: list[Path], strict: bool, tolerance: float, min_pcc: float | None, html: str | None) -> int:
    attempts = list(map(StageReport.load, paths))
    names = [attempt.name for attempt in attempts]
    for attempt, path in zip(attempts, paths, strict=True):
        attempt.name = str(path) if names.count(attempt.name) > 1 else attempt.name
    compared = StageComparison(attempts, tolerance, MIN_PCC if min_pcc is None else min_pcc)
    print(compared)
    if html is not None:
        print(printable(f"Page: {_write_page(stage_page.comparison(compared), html)}"))
    for outcome in compared.outcomes:
        if why := outcome.mismatches * (strict or min_pcc is not None) + outcome.unchecked * (min_pcc is not None):
            raise BadInput(f"{outcome.name} cannot be compared with the first attempt. {' '.join(why)}")
    return int((strict and compared.regressed) or (min_pcc is not None and compared.first_drift is not None))


def _write_page(content: str, path: str | Path) -> Path:
    target = Path(os.path.expanduser(path))
    if target.is_dir() or target.suffix.lower() in (".json", ".csv", ".npz"):
        fault = "a folder" if target.is_dir() else "no page"
        raise BadInput(f"--html: {target} is {fault}. Name a file, such as run.html.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(content, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"--html: cannot write {target} ({describe(error)}). Name another file.") from error
    return target
