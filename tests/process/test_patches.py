import copy
import itertools
import pickle
import sys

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


def test_a_method_of_a_class_is_wrapped_and_an_inherited_one_is_inherited_again():
    class Child(Target):
        pass

    original = Target.speak
    with Patches() as patches:
        patches.wrap(Target, "speak", lambda inner, self: inner(self) + "a")
        patches.wrap(Child, "speak", lambda inner, self: inner(self) + "b")
        assert (Target().speak(), Child().speak(), Target.speak.__name__) == ("xa", "xab", "speak")
    assert Target.speak is original and "speak" not in vars(Child)


def test_a_function_of_a_module_still_pickles_and_does_not_become_a_method():
    original = sys.exit
    with Patches() as patches:
        patches.wrap(sys, "exit", lambda inner, *arguments: arguments)
        assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
        assert type("Holder", (), {"exit": sys.exit})().exit(3) == (3,)
    assert sys.exit is original


def test_a_wrapper_that_someone_added_over_ours_survives():
    target, patches = Target(), Patches()
    patches.wrap(target, "speak", lambda inner: inner() + "a")
    target.speak = lambda ours=target.speak: ours() + "z"
    patches.remove()
    assert target.speak() == "xz"
