"""Small random scripts around one loader, each run with the stock loader and tuned.

`python -m tests.loader.scripts SECONDS [FIRST_SEED]` runs as many as fit into that time.
"""

import dataclasses
import itertools
import logging
import random
import sys
import time
import traceback

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader
from tests import support

LENGTH = 24
DRAWS = {
    None: float,
    "python": random.random,
    "numpy": np.random.rand,
    "torch": lambda: torch.rand((), dtype=torch.double).item(),
}


class Editable:
    def __init__(self, draws, bad):
        self.draws, self.bad, self.offset, self.table = draws, bad, 0, np.zeros((LENGTH, 2000))

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if index == self.bad:
            raise LookupError(index)
        return index, self.offset + int(self.table[index, 1000]), DRAWS[self.draws]()


class Skipping:
    """The loop sets how far it steps."""

    def __init__(self):
        self.step = 1

    def __iter__(self):
        index = 0
        while index < LENGTH:
            yield index
            index += self.step


@dataclasses.dataclass
class Script:
    workers: int
    persistent: bool
    sampler: str
    draws: str | None
    bad: int | None
    actions: list

    @classmethod
    def random(cls, seed):
        draw = random.Random(seed)
        workers, persistent = [(0, False), (2, False), (2, True)][seed % 3]
        draws = draw.choice([*DRAWS, None])
        # With no workers, the stock loader's draws for its samples move the generator that shuffles.
        samplers = ["own generator", "list", "custom", *["shuffled"] * bool(workers or draws != "torch")]
        kinds = ["iter", "take", "take", "take", "finish", "break", "edit sampler", "reseed", "draw", "resume"]
        # Unlike the stock ones, our persistent workers see edits, and serve two live iterators.
        kinds += [] if persistent else ["edit attribute", "edit array"]
        actions = [(draw.choice(kinds), 0 if persistent else draw.randrange(2), draw.randint(1, 3)) for _ in range(14)]
        return cls(workers, persistent, draw.choice(samplers), draws, draw.choice([None, None, 13]), actions)


class Run:
    """`events` is what must be equal. `draws` has each batch's random numbers, by its pass and position."""

    def __init__(self, script, wrap):
        self.script, self.wrap, self.events, self.draws, self.reseeded = script, wrap, [], {}, {}
        self.dataset = Editable(script.draws, script.bad)
        self.sampler = {"list": list(range(LENGTH)), "custom": Skipping()}.get(script.sampler)
        self.loader, self.live, self.passes, self.seed, self.resumable = self.build(), {}, 0, None, False
        support.seed()
        for kind, slot, number in script.actions:
            getattr(self, kind.replace(" ", "_").replace("break", "leave"))(slot, number)
        self.live.clear()
        if not script.persistent:
            self.events.append(("processes left", len(support.children())))
        self.loader = None
        self.events.append(("processes left", len(support.children())))

    def build(self):
        script = self.script
        generator = torch.Generator().manual_seed(1) if script.sampler == "own generator" else None
        order = {"shuffle": True, "generator": generator} if self.sampler is None else {"sampler": self.sampler}
        workers = {"num_workers": script.workers, "persistent_workers": script.persistent}
        return self.wrap(DataLoader(self.dataset, 2, **order, **workers))

    def iter(self, slot, number):
        self.passes += 1
        self.live[slot], self.resumable = [iter(self.loader), self.passes, 0], True

    def take(self, slot, number):
        if slot not in self.live:
            self.iter(slot, number)
        for _ in range(number):
            state = self.live[slot]
            try:
                indices, values, draws = next(state[0])
            except StopIteration:
                self.events.append("end")
                del self.live[slot]
                return
            except LookupError as error:
                if not isinstance(self.loader, TunedLoader):  # Else a reference cycle would keep its workers.
                    traceback.clear_frames(error.__traceback__)
                self.events.append("raised")
            else:
                self.events.append((indices.tolist(), values.tolist()))
                self.draws[state[1], state[2]] = draws.tolist()
                self.reseeded[state[1], state[2]] = None if state[2] else self.seed
            state[2], self.seed = state[2] + 1, None

    def finish(self, slot, number):
        self.take(slot, 100)

    def leave(self, slot, number):
        self.live.pop(slot, None)

    def edit_attribute(self, slot, number):
        self.dataset.offset, self.resumable = self.dataset.offset + number, False

    def edit_array(self, slot, number):
        self.dataset.table[:, 1000] += 100
        self.resumable = False

    def edit_sampler(self, slot, number):
        if self.script.sampler == "list":
            self.sampler.append(number)
        elif self.script.sampler == "custom":
            self.sampler.step = number
        self.resumable = False

    def reseed(self, slot, number):
        support.seed(number % 2)
        self.seed = None
        if self.script.sampler != "shuffled" and self.script.draws != "torch":  # `iter()` draws from torch's.
            self.seed = number % 2

    def draw(self, slot, number):
        numbers = {name: draw() for name, draw in DRAWS.items()}
        self.seed = None
        if not self.script.workers:
            del numbers[self.script.draws]
        self.events.append(numbers)

    def resume(self, slot, number):
        """The stock loader simply goes on."""
        state = self.live.get(slot)
        alone = state and len(self.live) == 1 and state[1] == self.passes and state[2]
        if alone and self.resumable and isinstance(self.loader, TunedLoader):
            saved, state[0] = self.loader.state_dict(), None
            self.loader = self.build()
            support.seed(99)
            self.loader.load_state_dict(saved)
            state[0] = iter(self.loader)
        self.take(slot, 1)  # A resumed pass gets back to its place here, so no edit may come first.


def tuned(script, schedule):
    support.use_policy(support.retuning(schedule, every=2))
    return Run(script, TunedLoader)


def check(seed):
    script, draw, policy = Script.random(seed), random.Random(seed), TunedLoader._make_policy
    try:
        one, other = (tuned(script, [(draw.randrange(4), draw.choice([1, 2, 8])) for _ in range(5)]) for _ in range(2))
    finally:
        support.use_policy(policy)
    stock = Run(script, lambda loader: loader)
    assert one.events == other.events == stock.events, script
    assert one.draws == other.draws, script
    never_reseeds = all(kind != "reseed" for kind, _, _ in script.actions)
    for first, second in itertools.combinations(stock.draws, 2):
        # With no workers, the stock numbers also depend on how many were drawn since the last seed.
        if script.workers or never_reseeds or None not in (stock.reseeded[first], stock.reseeded[second]):
            same = [run.draws[first][0] == run.draws[second][0] for run in (one, stock)]
            assert same[0] == same[1], (script, first, second)


if __name__ == "__main__":
    logging.getLogger("lightning_dataperf").setLevel(logging.ERROR)
    deadline, first = time.monotonic() + float(sys.argv[1]), int((sys.argv[2:] or [0])[0])
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(first)):
        try:
            check(number)
        except Exception:
            print("seed", number)
            raise
    print(f"{number + 1 - first} scripts agreed")
