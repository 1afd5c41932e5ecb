"""`dataperf report` and `dataperf compare`."""

import os
from pathlib import Path
from typing import NamedTuple

from lightning_dataperf.cli import pages
from lightning_dataperf.report import files
from lightning_dataperf.report.diagnosis import comparison, ranks
from lightning_dataperf.report.render import page, text
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import BadInput, count, printable

_MOST_RANK_FILES = 65_536


class _Saved(NamedTuple):
    path: str
    report: Report
    notes: list[str]


def report(run: str, html: str | None) -> int:
    saved = _open(run)
    if html is None:
        print(text.whole(saved.report, [f"Report: {saved.path}", *saved.notes]))
        return 0
    target = pages.write(page.page(saved.report, saved.path, saved.notes), html or _page_beside(saved.path))
    print(text.summary(saved.report, saved.path, {}), *map(printable, [*saved.notes, f"Page: {target}"]), sep="\n  ")
    return 0


def compare(runs: list[str], fail_on_regression: bool, tolerance: float) -> int:
    saved = list(map(_open, runs))
    names = [f"run {number}" for number in range(1, len(saved) + 1)]
    notes = []
    for name, each in zip(names, saved, strict=True):
        notes += _describe(name, each, saved[0], fail_on_regression)
    rows = comparison.compare([each.report for each in saved], tolerance)
    worse = comparison.regressions(rows)
    notes += ["", f"A change is marked if it exceeds both the noise within the runs and {tolerance:.0%} of a step."]
    notes += [f"Regression: {label}, in {names[number]}." for label, number in worse] or ["No regression."]
    print(text.comparison(names, rows, notes))
    return int(fail_on_regression and bool(worse))


def _describe(name: str, saved: _Saved, baseline: _Saved, strict: bool) -> list[str]:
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


def _open(run: str) -> _Saved:
    paths = files.find(run)
    path, notes = paths[0], []
    if len(paths) > 1:
        notes.append(f"This is the latest of {count(len(paths), 'report')} in {run}. Name a file to see another.")
    opened = files.load(path)
    if opened.rank == 0 and opened.ranks and (opened.status != "finished" or len(opened.ranks) < opened.world_size):
        # Rank 0 had not heard from all the others when it last saved.
        known = {rank.rank: rank for rank in opened.ranks}
        for number in range(1, min(opened.world_size, _MOST_RANK_FILES)):
            if files.exists(other := files.for_rank(path, number)):
                known |= {rank.rank: rank for rank in files.load(other).ranks}
        opened = ranks.across(opened, list(known.values()))
    return _Saved(path, opened, notes)


def _page_beside(path: str) -> Path:
    return Path(os.path.basename(path) if "://" in path else path).with_suffix(".html")
