"""Which modules are the stages."""

import difflib
import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_dataperf.stages.rows import COMMUNICATION, OUTSIDE, TOTAL

StageChoice = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
Stages = dict[str, list[nn.Module]]


def check(stages: Any) -> None:
    groups = list(stages.values()) if isinstance(stages, Mapping) else [stages]
    labels = list(stages) if isinstance(stages, Mapping) else []
    valid = all(
        isinstance(group, Sequence) and group and all(isinstance(name, str) for name in group) for group in groups
    )
    if stages is not None and not (groups and valid and all(isinstance(label, str) for label in labels)):
        raise TypeError(
            '`stages` must be names or patterns, as in ["backbone.*", "head"], or {"label": names}; '
            f"got {stages!r:.100}."
        )
    if {OUTSIDE, COMMUNICATION, TOTAL} & set(labels):
        raise ValueError(f"`stages`: {OUTSIDE}, {COMMUNICATION} and {TOTAL} are rows of our own. Choose another label.")


def select(model: nn.Module, stages: StageChoice) -> Stages:
    if stages is None:
        found = [(name, name, module) for name, module in _default(model)]
    elif isinstance(stages, Mapping):
        found = [(label, *each) for label, patterns in stages.items() for each in _matches(model, patterns)]
    else:
        found = [(name, name, module) for name, module in _matches(model, stages)]
    selected: Stages = {}
    labels: dict[nn.Module, str] = {}
    for label, name, module in found:
        if module not in labels:
            labels[module] = label
            selected.setdefault(label, []).append(module)
        elif labels[module] != label and isinstance(stages, Mapping):
            raise ValueError(f"`stages`: {name!r} is in both {labels[module]!r} and {label!r}. Keep it in one.")
    return selected


def class_names(modules: list[nn.Module]) -> str:
    kinds = (getattr(module, "_orig_mod", module) for module in modules)
    return ", ".join(dict.fromkeys(getattr(each, "original_name", type(each).__name__) for each in kinds))


def opening(model: nn.Module, stages: Stages, stage: str) -> list[str] | dict[str, list[str]] | None:
    """The `stages` argument that splits one stage into its parts and keeps the others. `None` if it has no parts."""
    names = {module: name for name, module in reversed(list(_visible(model, "")))}
    parts = [names[module] for module in stages[stage]]
    if len(parts) == 1:
        parts = [name for name, _ in _default(stages[stage][0], f"{parts[0]}.")]
    if len(parts) < 2:
        return None
    groups = {label: [names[module] for module in modules] for label, modules in stages.items() if label != stage}
    if any(members != [label] for label, members in groups.items()):
        return groups | {part: [part] for part in parts if not any(part in members for members in groups.values())}
    chosen = dict.fromkeys(name for label in stages for name in (parts if label == stage else [label]))
    siblings: dict[str, set[str]] = {}
    for name, _ in _visible(model, ""):
        siblings.setdefault(name.rpartition(".")[0], set()).add(name)
    whole = {parent for parent, members in siblings.items() if parent and members <= chosen.keys()}
    return list(dict.fromkeys(f"{up}.*" if (up := name.rpartition(".")[0]) in whole else name for name in chosen))


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile`, its `compile` method, Lightning or TorchScript. Python sees no call inside it."""
    signs = ("dynamo_ctx", "_compiled_call_impl", "_compiler_ctx")
    script = getattr(getattr(torch, "jit", None), "ScriptModule", ())  # torch is removing TorchScript.
    return isinstance(module, script) or any(vars(module).get(sign) is not None for sign in signs)


def children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The module's children. A container with no `forward`, such as a `ModuleList`, is replaced by its own."""
    for name, child in () if is_compiled(module) else module.named_children():
        if not is_compiled(child) and getattr(child.forward, "__func__", None) is nn.Module.forward:
            yield from children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _default(model: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """A model that only wraps another, with perhaps a loss and metrics, is a container too."""
    found = list(children(model, prefix))
    working = [each for each in found if not _is_loss_or_metric(each[1])]
    if len(working) != 1:
        return found
    name, only = working[0]
    is_layer = type(only).__module__.startswith("torch.nn.") and not isinstance(only, nn.Sequential)
    inner = [] if is_layer else _default(only, f"{name}.")
    return inner + [each for each in found if each[1] is not only] if inner else found


def _is_loss_or_metric(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__.endswith(("Loss", "Criterion")) or any(
        base.__module__.startswith("torchmetrics") for base in kind.__mro__
    )


def _matches(model: nn.Module, patterns: str | Sequence[str]) -> Iterator[tuple[str, nn.Module]]:
    modules = dict(_visible(model, ""))
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        parts = pattern.split(".")
        names = [
            name
            for name in modules
            if name.count(".") == len(parts) - 1 and all(map(fnmatch.fnmatchcase, name.split("."), parts))
        ]
        if not (names := [pattern] if pattern in modules else names):
            raise ValueError(f"`stages`: {pattern!r} matches no module. {_hint(pattern, model, modules)}")
        yield from ((name, modules[name]) for name in names)


def _visible(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in () if is_compiled(module) else module._modules.items():
        if child is not None:
            yield prefix + name, child
            yield from _visible(child, f"{prefix}{name}.")


def _hint(pattern: str, model: nn.Module, modules: dict[str, nn.Module]) -> str:
    for name, module in {"": model, **modules}.items():
        if is_compiled(module) and (not name or pattern.startswith(f"{name}.")):
            return f"{name or 'The model'} is compiled as a whole. Compile its parts one by one, to see them apart."
    close = [name for name in modules if name.lower().endswith(f".{pattern.lower()}")]
    close += difflib.get_close_matches(pattern.lower(), modules)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"The model's children are: {', '.join(name for name in modules if '.' not in name)[:300] or 'none'}."
