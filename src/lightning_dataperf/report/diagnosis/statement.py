"""Putting a finding together from its verdict, its place, its evidence and its action."""

from dataclasses import replace
from typing import Any

from lightning_dataperf.measure.records import Site
from lightning_dataperf.report.diagnosis import wording
from lightning_dataperf.report.diagnosis.advice import Action
from lightning_dataperf.report.diagnosis.case import LoopCase
from lightning_dataperf.report.schema import Finding

_LEAST_SPEEDUP = 1.05


def finding(
    code: str, verdict: str, site: Site | None, detail: str, advice: str, lost_s: float, **more: Any
) -> Finding:
    """`verdict` has no full stop, since the place follows it in the message."""
    message = f"{verdict}{wording.at(site) if site else ''}. {detail}".rstrip()
    named = {name: getattr(site, name) for name in ("where", "call", "stage", "caller", "inside")} if site else {}
    fields = {"max_gain_s": lost_s, "planned_lost_s": lost_s, **named, **more}
    return Finding(code, message, advice, lost_s=lost_s, verdict=f"{verdict}.", detail=detail, **fields)


def in_loop(
    case: LoopCase,
    code: str,
    verdict: str,
    site: Site | None,
    detail: str,
    lost_s: float,
    action: Action | None = None,
    **more: Any,
) -> Finding:
    planned_s = lost_s * case.report.planned_scale
    found = finding(code, verdict, site, detail, "", lost_s, loop=case.name, planned_lost_s=planned_s, **more)
    return advised(case, found, action) if action else found


def advised(case: LoopCase, found: Finding, action: Action) -> Finding:
    if action.step_s is None:
        return replace(found, advice=action.text)
    # The action may cure more than this one cause, but never more than the wait.
    gain_s = max(case.step_s - max(action.step_s, case.compute_s), 0.0) * case.loop.steps
    all_s = case.report.steady_s
    evidence = {**found.evidence, "next_step_s": action.step_s, "from_second_epoch": action.later_epochs}
    speedup = all_s / max(all_s - gain_s, all_s / 1000, 1e-9)
    if speedup < _LEAST_SPEEDUP:
        return found
    return replace(found, advice=action.text, max_gain_s=max(gain_s, found.lost_s), speedup=speedup, evidence=evidence)


def ranked(findings: list[Finding]) -> list[Finding]:
    """By the loss over the whole planned run. Imports never lead a wait, which grows with any longer run."""
    waits = any(each.loop and each.lost_s for each in findings)

    def order(each: Finding) -> tuple[bool, bool, float]:
        return (
            not each.lost_s,
            waits and each.stage == "import" and not each.loop,
            -(each.planned_lost_s or each.lost_s),
        )

    return sorted(findings, key=order)
