"""How long a step would take with another worker count, or with part of the loading gone, from the run's own times."""

from collections.abc import Sequence

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import Site
from lightning_dataperf.report.diagnosis import hotspots
from lightning_dataperf.report.diagnosis.case import LoopCase

# A run with no workers cannot show what they cost. These are orders of magnitude.
_WORKER_START_S, _HANDOVER_S_A_BATCH, _HANDOVER_S_A_BYTE = 0.1, 1e-3, 1e-9


def step_s(case: LoopCase, workers: int, sites: Sequence[Site] | None = None, persistent: bool = False) -> float:
    """`sites` is the loading as it would be, if it changes."""
    # What the model leaves unexplained today, such as queueing for a core, slows the loading that remains too.
    fixed_s = 0.0 if case.workers else case.compute_s
    today_s = _modelled_s(case, case.workers, case.sites, 1.0)
    scale = max((case.step_s - fixed_s) / max(today_s - fixed_s, 1e-6), 1.0)
    new_s = _modelled_s(case, workers, case.sites if sites is None else sites, scale, persistent)
    # A ratio of two modelled times, so that an action which changes nothing gains nothing.
    unchanged_s = _modelled_s(case, case.workers, case.sites, scale)
    return max(case.step_s * new_s / max(unchanged_s, 1e-6), case.compute_s, 1e-5)


def _modelled_s(case: LoopCase, workers: int, sites: Sequence[Site], scale: float, persistent: bool = False) -> float:
    """With workers, the slowest of the main process, the workers, and the cores that they all share."""
    profile, steps = case.profile, case.loop.steps
    main = hotspots.cost(site for site in sites if hotspots.stays_in_main(site))
    load = hotspots.cost(site for site in sites if not hotspots.stays_in_main(site))
    main, load = (LoadCost(*(seconds * scale / steps for seconds in each)) for each in (main, load))
    if not workers:
        return case.compute_s + main.own_s + load.own_s
    handover_s = 0.0 if case.workers else _HANDOVER_S_A_BATCH + _HANDOVER_S_A_BYTE * profile.batch.bytes
    cpu_s = load.cpu_s * case.parallelism + handover_s + main.cpu_s + case.compute_s * profile.step_cores
    steady_s = max(case.compute_s + main.own_s, (load.own_s + handover_s) / workers, cpu_s / case.free_cores)
    # Each epoch starts with idle workers, and waits for a whole batch.
    start_s = 0.0 if persistent or profile.loader.persistent else profile.workers.start_s or _WORKER_START_S
    return steady_s + (max(load.own_s - steady_s, 0.0) + start_s) / case.epoch_steps
