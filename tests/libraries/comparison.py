"""What a tuned run must have in common with the stock run. Each function says what is wrong, or returns `None`."""

from tests.libraries import leaves
from tests.libraries.calls import STALL
from tests.libraries.runs import Run


def changed_data(tuned: Run, stock: Run) -> str | None:
    """For a run that must be the stock one, bit for bit."""
    return leaves.first_difference(tuned.batches, stock.batches) or _changed_random_state(tuned, stock)


def changed_samples(tuned: Run, stock: Run) -> str | None:
    """For an elastic loader with random augmentation, whose random numbers are its own."""
    # BasicSR's `worker_init_fn` fixes its seeds, so its stock epochs repeat each other, and ours must too.
    if (distinct := _distinct(tuned)) != len(tuned.batches) and not distinct == _distinct(stock) == len(
        tuned.batches
    ) / 2:
        return f"random numbers repeat: only {distinct} of {len(tuned.batches)} batches are distinct"
    return (
        leaves.first_difference(tuned.sample_ids, stock.sample_ids)
        or leaves.first_difference(_structure(tuned), _structure(stock))
        or _changed_random_state(tuned, stock)
    )


def stall(tuned: Run, stock: Run) -> str | None:
    if tuned.calls > stock.calls + STALL:
        return f"the main process made over {STALL:,} Python calls beyond the stock run's {stock.calls:,}"
    return None


def _changed_random_state(tuned, stock):
    same = tuned.next_random_number == stock.next_random_number
    return None if same else "the main process's random state is not the stock run's"


def _structure(run):
    return [leaves.structure(batch) for batch in run.batches]


def _distinct(run):
    """Batches that differ in their largest array, which is the augmented one."""
    return len({max(batch, key=lambda leaf: leaf.size).value for batch in run.batches})
