"""Finding a stack's transform step from its code alone."""

import threading
from types import SimpleNamespace

import pytest

from lightning_dataperf.measure.sampling import source
from lightning_dataperf.measure.sampling.pipelines import Pipelines
from lightning_dataperf.util import walk

stacks = []


class Compose:
    def __init__(self, *steps):
        self.transforms = steps

    def __call__(self):
        for step in self.transforms:
            step()


class Transform:
    """As in torchvision and Albumentations, every step's call starts in the same code."""

    def __call__(self):
        self.apply()


class Resize(Transform):
    def apply(self):
        stack = source.stack_of(threading.get_ident())
        stacks.append(stack[[frame.function for frame in stack].index("load") :])


class Shrink(Resize):
    pass


class RandomCrop(Transform):
    def apply(self):
        Resize.apply(self)


class TwoViews:
    def __init__(self, view):
        self.view = view

    def __call__(self):
        self.view()


def steps_of(dataset, pipeline):
    def load():
        (pipeline or GLOBAL)()

    stacks.clear()
    load()
    return [Pipelines(dataset).step_in(stack)[:3] for stack in stacks]


GLOBAL = Compose(Resize())
RESIZE, CROP = ("Resize", False, True), ("RandomCrop", True, False)


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        (Compose(RandomCrop(), Compose(Resize())), [CROP, ("Resize", False, False)]),
        (Compose(TwoViews(Compose(Resize()))), [RESIZE]),
        (Compose(Resize(), Shrink()), [("Resize or Shrink", False, True)] * 2),
        (Compose(Resize(), RandomCrop(), Resize()), [("Resize", False, False), CROP, ("Resize", False, False)]),
    ],
    ids=["nested", "within a step", "the same code", "twice"],
)
def test_each_step_is_found_in_the_dataset(pipeline, expected):
    assert steps_of(SimpleNamespace(parts=[SimpleNamespace(transform=lambda: pipeline())]), pipeline) == expected


def test_a_global_pipeline_is_found_through_the_stack():
    assert steps_of(None, None) == [RESIZE]


def test_the_walk_meets_each_object_once_and_runs_none_of_the_users_code():
    class Lazy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

    inner, unseen = SimpleNamespace(), SimpleNamespace()
    inner.outer = outer = Lazy(first=inner, again=inner, long=(long := [0] * 1000 + [unseen]))
    assert list(map(id, walk.reachable(outer, walk.members))) == [id(outer), id(inner), id(long)]
