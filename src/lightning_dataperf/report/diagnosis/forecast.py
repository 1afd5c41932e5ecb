"""How long a step would take with another worker count, or with part of the loading gone."""

from collections.abc import Iterable

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import Site
from lightning_dataperf.report.diagnosis import hotspots
from lightning_dataperf.report.diagnosis.case import LoopCase

# What the stock loader's workers add. `benchmarks/advice.py` holds the forecasts against real runs.
_SEND_S_A_BATCH, _SEND_S_A_TENSOR, _SEND_S_A_BYTE = 3e-4, 4e-4, 1.4e-9
_RECEIVE_SHARE = 0.5
_WORKER_START_S = 0.1
_HANDSHAKE_S_A_TENSOR = 1.5e-3
"""The main process asks the worker for each tensor's file, and waits for it to get a core and the GIL."""
_MULTITHREADED_CORES = 1.4
_IN_MAIN_PROCESS = ("sampler", "transfer")


def step_s(case: LoopCase, workers: int | None = None, without: Iterable[Site] = (), added_s: float = 0.0) -> float:
    """`without` are the sites that would cost nothing, and `added_s` the CPU time a batch that takes their place."""
    now, gone = case.batch_cost(*_IN_MAIN_PROCESS, "transport"), hotspots.cost(without)
    cpu_s = max(now.cpu_s - gone.cpu_s / case.loop.steps, 0.0) + added_s
    blocked_s = max(now.blocked_s - gone.blocked_s / case.loop.steps, 0.0)
    # What the model leaves unexplained today, such as other jobs on the cores, slows the loading that remains too.
    fixed_s = 0.0 if case.workers else case.compute_s
    scale = max((case.step_s - fixed_s) / max(_modelled_s(case, case.workers, now) - fixed_s, 1e-6), 1.0)
    cost = LoadCost(cpu_s * scale, blocked_s * scale)
    return max(_modelled_s(case, case.workers if workers is None else workers, cost), 1e-5)


def handshakes_s(case: LoopCase) -> float:
    """How long the main process would wait, for each batch, on stock workers that are busy."""
    cost = case.batch_cost()
    return _HANDSHAKE_S_A_TENSOR * case.profile.batch.tensors * cost.cpu_s / (cost.own_s or 1.0)


def threads_left(case: LoopCase, workers: int) -> int | None:
    """For a step on several CPU threads: how many it can keep beside new workers, if it must give some up.

    A thread that shares its core makes all the others wait at each operation, so the run can get slower.
    """
    cost, threads = case.batch_cost(), case.profile.step_cores
    if case.report.clock != "host" or threads < _MULTITHREADED_CORES or workers <= case.workers:
        return None
    left = max(round(case.report.cores - workers * cost.cpu_s / (cost.own_s or 1.0)), 1)
    return left if left < round(threads) else None


def _modelled_s(case: LoopCase, workers: int, cost: LoadCost) -> float:
    """With workers, the slowest of the main process, the workers, and the cores that they all share."""
    profile, cores = case.profile, max(case.report.cores, 1.0)
    in_main_s = sum(site.cpu_s + site.blocked_s for site in profile.sites if site.stage in _IN_MAIN_PROCESS)
    main_s = case.compute_s + in_main_s / case.loop.steps
    if not workers:
        return main_s + cost.own_s
    send_s = _SEND_S_A_BATCH + _SEND_S_A_TENSOR * profile.batch.tensors
    receive_s = _RECEIVE_SHARE * send_s
    if not case.workers:  # Else the workers' own samples have the cost of stacking into shared memory.
        send_s += _SEND_S_A_BYTE * profile.batch.bytes
    all_cpu_s = cost.cpu_s + send_s + receive_s + main_s * min(profile.step_cores, cores)
    if threads := threads_left(case, workers):
        main_s *= profile.step_cores / threads
    steady_s = max(main_s + receive_s, (cost.own_s + send_s) / workers, all_cpu_s / cores)
    # Each epoch starts with idle workers, and waits for a whole batch.
    epoch_steps = profile.loader.batches or case.loop.steps / max(case.loop.epochs, 1)
    return steady_s + (max(cost.own_s - steady_s, 0.0) + _WORKER_START_S) / epoch_steps
