"""Running `on_train_epoch_start` a second time, so that it sets up the data again and changes nothing twice.

The saving run notes each small value that the hooks changed, as it was before them. A resume sets those values, so
that the hooks see what they saw the first time. After the hooks it puts back all that came from the checkpoint.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.resume import encoding
from lightning_dataperf.loader.resume.passes import digest

_MAX_NUMBERS = 64
_FLAGS = ("training", "track_running_stats")


class EpochHooks:
    """For one trainer's fit."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.before: dict[str, str] = {}
        """The values that this epoch's hooks changed, as they were, by their owner and name."""
        self._restored: set[str] = set()
        """The names of the small values that loading the checkpoint has set."""
        self.loaded_states: Mapping[str, Any] = {}
        """The checkpoint's states of callbacks and of the datamodule."""

    def run(self, hooks: Callable[[], None]) -> None:
        before = self._small_values()
        hooks()
        self.before = {name: before[name] for name in _changed(before, self._small_values()) & before.keys()}

    def restore(self, inner: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Wraps Lightning's loading of the module, the datamodule and the callbacks."""
        before = self._small_values()
        inner(*args, **kwargs)
        self._restored = _changed(before, self._small_values())

    @contextlib.contextmanager
    def repeating(self, before: Mapping[str, str]) -> Iterator[None]:
        """Around the second run of hooks whose first run gave `before`."""
        held = {name: text for name, text in self._small_values().items() if name in self._restored}
        with _keeping_states(self._trainer, self.loaded_states), _keeping_weights(self._trainer.lightning_module):
            with _keeping_optimizers(self._trainer):
                self._set(before)
                yield
            self._set(held)
        self.loaded_states = {}

    def _owners(self) -> dict[str, MutableMapping[str, Any]]:
        """Lightning's own callbacks set up no data, and some know by their state that an epoch has begun already."""
        trainer, module = self._trainer, self._trainer.lightning_module
        owners = {"module": vars(module), "datamodule": getattr(trainer.datamodule, "__dict__", {})}
        for each in trainer.callbacks:
            if not lightning.defines(type(each).on_train_epoch_start):
                owners[f"callback {each.state_key}"] = vars(each)
        for number, config in enumerate(trainer.lr_scheduler_configs):
            owners[f"scheduler {number}"] = vars(config.scheduler)
        for number, group in enumerate(group for each in trainer.optimizers for group in each.param_groups):
            owners[f"group {number}"] = group
        owners["tensor"] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        return owners

    def _small_values(self) -> dict[str, str]:
        texts = {}
        for label, owner in self._owners().items():
            for name, value in owner.items():
                if _size(value) <= _MAX_NUMBERS:
                    with contextlib.suppress(TypeError, RuntimeError):  # It is no plain data.
                        plain = value.detach().cpu() if isinstance(value, torch.Tensor) else value
                        texts[f"{label}/{name}"] = encoding.encode(plain)
        return texts

    def _set(self, texts: Mapping[str, str]) -> None:
        owners, now = self._owners(), self._small_values()
        for key, text in texts.items():
            label, _, name = key.rpartition("/")
            if label in owners and now.get(key) != text:
                old, value = owners[label].get(name), encoding.decode(text)
                if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor):
                    old.data = value.to(old.device)
                else:
                    owners[label][name] = value


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    return {name for name in {*before, *after} if before.get(name) != after.get(name)}


def _size(value: Any, depth: int = 0) -> int:
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and not is_lazy(value)):
        return math.prod(value.shape)
    if type(value) in (dict, list, tuple, set) and len(value) <= _MAX_NUMBERS and depth < 4:
        return sum(_size(each, depth + 1) for each in (value.values() if type(value) is dict else value))
    is_scalar = type(value) in (bool, int, float, str, type(None)) or isinstance(value, np.generic)
    return 1 if is_scalar else _MAX_NUMBERS + 1


@contextlib.contextmanager
def _keeping_values(tensors: list[torch.Tensor]) -> Iterator[None]:
    """The copies are on the host, where the checkpoint was a moment ago. A sharded tensor gives this rank's part."""
    parts = [getattr(tensor.data, "_local_tensor", tensor) for tensor in tensors]
    copies = [(part, part.data, part.detach().to("cpu", copy=True)) for part in parts if part.layout == torch.strided]
    yield
    for part, data, values in copies:
        part.data = data if torch.equal(data.cpu(), values) else data.copy_(values)


@contextlib.contextmanager
def _keeping_weights(model: torch.nn.Module) -> Iterator[None]:
    held = [
        (table, name, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None and not is_lazy(tensor) and name not in module._non_persistent_buffers_set
    ]
    extras = [
        module for module in model.modules() if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    ]
    states = [copy.deepcopy(module.get_extra_state()) for module in extras]
    with _keeping_values([tensor for _, _, tensor in held]):
        yield
    for table, name, tensor in held:
        if (replacement := table.get(name)) is not None and replacement is not tensor:
            replacement.data = tensor.data
    for module, state in zip(extras, states, strict=True):
        module.set_extra_state(state)


@contextlib.contextmanager
def _keeping_optimizers(trainer: Any) -> Iterator[None]:
    """If the hooks put a new optimiser or scheduler in place of one, the checkpoint's state was the new one's."""
    optimizers = list(trainer.optimizers)
    groups = [[(group, dict(group)) for group in each.param_groups] for each in optimizers]
    states = [{key: copy.copy(state) for key, state in each.state.items()} for each in optimizers]
    schedules = [copy.deepcopy(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]
    values = [value for each in states for state in each.values() if type(state) is dict for value in state.values()]
    with _keeping_values([value for value in values if isinstance(value, torch.Tensor)]):
        yield
    for old, new, kept_groups, state in zip(optimizers, trainer.optimizers, groups, states, strict=False):
        old.param_groups[:] = [group for group, _ in kept_groups]
        for group, settings in kept_groups:
            group.update(settings)
        old.state.clear()
        old.state.update(state)
        if new is not old:
            new.load_state_dict(old.state_dict())
    for config, schedule in zip(trainer.lr_scheduler_configs, schedules, strict=False):
        config.scheduler.load_state_dict(schedule)


@contextlib.contextmanager
def _keeping_states(trainer: Any, loaded: Mapping[str, Any]) -> Iterator[None]:
    """A callback or datamodule whose `state_dict` the hooks change loads the checkpoint's again."""
    owners = {each.state_key: each for each in trainer.callbacks} | {"datamodule": trainer.datamodule}
    states = copy.deepcopy({name: state for name, state in loaded.items() if name in owners and state})
    before = {name: digest(owners[name].state_dict()) for name in states}
    yield
    for name, state in states.items():
        if digest(owners[name].state_dict()) != before[name]:
            owners[name].load_state_dict(state)


def training_flags(model: torch.nn.Module) -> dict[str, bool]:
    """What freezing and unfreezing change. Lightning's checkpoints lack it."""
    return {key: getattr(owner, name) for key, (owner, name) in _flag_owners(model).items()}


def set_training_flags(model: torch.nn.Module, flags: Mapping[str, bool]) -> None:
    for key, (owner, name) in _flag_owners(model).items():
        if key in flags:
            setattr(owner, name, flags[key])


def _flag_owners(model: torch.nn.Module) -> dict[str, tuple[Any, str]]:
    owners = [
        (path, module, name) for path, module in model.named_modules() for name in _FLAGS if hasattr(module, name)
    ]
    parameters = [(path, parameter, "requires_grad") for path, parameter in model.named_parameters()]
    return {f"{path}/{name}": (owner, name) for path, owner, name in (*owners, *parameters)}
