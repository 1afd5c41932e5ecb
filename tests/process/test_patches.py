import copy
import itertools

import pytest

from lightning_dataperf.process.patches import Patches


class Target:
    def speak(self):
        return "x"


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_wrappers_come_off_in_any_order(order):
    target, patches = Target(), {name: Patches() for name in "abc"}
    for name in "abc":
        patches[name].wrap(target, "speak", lambda inner, name=name: inner() + name, outermost=name == "a")
    expected = "xbca"
    assert copy.deepcopy(target).speak() == "x"
    for name in order:
        assert target.speak() == expected
        patches[name].remove()
        expected = expected.replace(name, "")
    assert vars(target) == {}
