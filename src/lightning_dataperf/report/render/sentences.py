"""The sentences that the terminal and the HTML page both show, as plain strings."""

import re
from collections.abc import Sequence

from lightning_dataperf.report.schema import Finding, Report
from lightning_dataperf.util.log import count, duration

_LONG_UNSAMPLED_S = 15.0
_TRIAL_FACTOR = 1.5
_NOTABLE_SHARE = 0.1
_SENTENCE_END = re.compile(r"(?<=[^.]\.) (?=[A-Z`])")


def headline(report: Report) -> str:
    ending = "" if report.status == "finished" else f" ({report.status})"
    worst = report.main_loop
    if worst is None:
        return f"no step was completed{ending}." + " A step ends when the next batch is asked for." * report.plain_loop
    if report.has_no_loader:
        steps, wall = count(report.loops["train"].steps, "optimiser step"), duration(report.loops["train"].wall_s)
        return f"train took {steps} in {wall}{ending}. Its wait for data is unknown: those steps used no loader."
    loop, whose = report.loops[worst], f" on rank {report.rank}" if report.world_size > 1 else ""
    between = f" Another {duration(report.between_passes_s)} went by between the loaders' passes."
    return (
        f"{worst} waited for data {loop.data_fraction:.0%} of the time{whose}, "
        f"{duration(loop.data_s)} of {duration(loop.wall_s)}{ending}."
        f"{between * (report.between_passes_s > _NOTABLE_SHARE * report.wall_s)}"
    )


def origin(report: Report) -> list[tuple[str, str]]:
    """What ran, when and where, each with its label. Reports before release 0.4.0 have none of it."""
    run = report.origin
    if not run.started:
        return []
    device = "CUDA" if report.clock == "cuda" else "no CUDA device"
    ranks = f", rank {report.rank} of {report.world_size}" * (report.world_size > 1)
    return [
        ("Ran", f"{run.command} in {run.folder}"),
        ("When", run.started),
        (
            "On",
            f"{run.host}, with {round(report.cores, 1):g} of {count(report.machine_cores, 'core')} and {device}{ranks}",
        ),
        ("With", ", ".join(f"{name} {version}" for name, version in run.versions.items())),
    ]


def parts(report: Report, finding: Finding) -> list[tuple[str, list[str]]]:
    """What follows a finding's verdict: each label, and the short lines under it."""
    place = [", in ".join(filter(None, (finding.where, finding.call))), finding.inside and f"down to {finding.inside}"]
    place.append(finding.caller and f"called from {finding.caller}")
    labelled: dict[str, Sequence[str | None]] = {
        "Where": place if finding.verdict else [],  # An older report has the place in its message.
        "Evidence": _SENTENCE_END.split(finding.detail),
        "Next": _SENTENCE_END.split(finding.advice),
        "Gain": [_gain(report, finding)],
    }
    return [(label, kept) for label, lines in labelled.items() if (kept := list(filter(None, lines)))]


def _gain(report: Report, finding: Finding) -> str:
    """One figure: a forecast where the action has one, and else a ceiling."""
    if finding.speedup:
        when = ", from the second epoch" if finding.evidence.get("from_second_epoch") else ""
        return f"About {finding.speedup:.1f}x faster{when}."
    if not finding.max_gain_s or finding.code == "data_bound":
        return ""
    if finding.code == "slow_startup":
        return f"At most {duration(finding.max_gain_s)} of each start."
    all_s = report.steady_s
    if (left_s := all_s - finding.max_gain_s) > all_s / 1000 > 0:
        return f"At most {all_s / left_s:.1f}x faster."
    return f"At most {duration(finding.max_gain_s)} of this run."


def planned(report: Report) -> str | None:
    """For a trial of a longer job: what its first finding comes to over the whole of it."""
    if report.planned_scale < _TRIAL_FACTOR or not (report.findings and report.findings[0].loop):
        return None
    steps, lost_s = round(report.planned_scale * report.loops["train"].steps), report.findings[0].planned_lost_s
    which = "the planned" if steps == report.planned_steps else "an epoch's"
    return f"Over {which} {steps:,} steps, the first finding would cost {duration(lost_s)}." if lost_s else None


def unsampled_startup(report: Report) -> str | None:
    startup = report.startup
    early = [name for name in ("imports", "script") if name in startup.details and not startup.details[name].sites]
    if (seconds := sum(startup.phases.get(name, 0.0) for name in early)) < _LONG_UNSAMPLED_S:
        return None
    return f"{duration(seconds)} passed before the Trainer began. `dataperf run SCRIPT` shows in which functions."
