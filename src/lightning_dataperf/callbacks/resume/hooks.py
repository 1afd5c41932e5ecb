"""Running `on_train_epoch_start` a second time, so that it sets up the data again and changes nothing twice.

The saving run notes each attribute that the hooks have changed: as it was after them, and before them too if it is
small. A resume gives the hooks the earlier values. The weights that they see are later ones, so afterwards it sets what
they had made the first time, and puts back all that came from the checkpoint.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_dataperf.callbacks.resume import attributes
from lightning_dataperf.callbacks.resume.attributes import Attribute, Reading, Saved
from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.resume.passes import digest

_FLAGS = ("training", "track_running_stats")
_CLOCKS = (time.time, time.monotonic, time.perf_counter)


class EpochHooks:
    """For one trainer's fit."""

    def __init__(self, trainer: Any, loaders: Callable[[], Mapping[str, Any]]) -> None:
        """`loaders` gives the DataLoaders of the moment, by name."""
        self._trainer, self._loaders = trainer, loaders
        self.before: Mapping[str, str] = {}
        """The small values that this epoch's hooks changed, as they were."""
        self.after: Saved = {}
        """All that the hooks of any epoch have changed, as this epoch's hooks left it."""
        self._begun: tuple[dict[str, str], dict[str, Reading]] | None = None
        self._restored: set[str] = set()
        """What loading the checkpoint has set."""
        self.loaded_states: Mapping[str, Any] = {}
        """The checkpoint's states of callbacks and of the datamodule."""

    def begin(self) -> None:
        """Just before the hooks."""
        self._begun = self.small_values(), self._read(self._places())

    def run(self, hooks: Callable[[], None]) -> None:
        """`hooks` sets up the epoch's loaders, and calls `begin`, before the hooks themselves."""
        began = [clock() for clock in _CLOCKS]
        hooks()
        if self._begun is None:
            return
        (small, before), self._begun, after = self._begun, None, self._read(self._places())
        self.before = {key: small[key] for key in _changed(small, self.small_values()) & small.keys()}
        notes = dict(self.after)
        for key in _written(before, after):
            value = after[key].value
            # A reading of the clock belongs to this process.
            if not (type(value) is float and any(at <= value <= now() for at, now in zip(began, _CLOCKS, strict=True))):
                in_place = key in before and before[key].value is value and notes.get(key, {}).get("in_place", True)
                notes[key] = {"in_place": in_place, "epoch": self._trainer.current_epoch}
        self.after = _saved(notes, after)

    def now(self) -> Saved:
        """What the hooks have changed, as it is at an epoch's end."""
        return _saved(self.after, self._read(self._places(), self.after)) if self.after else {}

    def restore(self, inner: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Wraps Lightning's loading of the module, the datamodule and the callbacks."""
        small, before = self.small_values(), self._read(self._places())
        inner(*args, **kwargs)
        self._restored = _changed(small, self.small_values()) | _written(before, self._read(self._places()))

    def load(self, saved: Saved) -> None:
        """Sets the attributes, but for those that the user's own code has loaded."""
        self.after = saved
        self._set({key: each for key, each in saved.items() if key not in self._restored})

    @contextlib.contextmanager
    def repeating(self, before: Mapping[str, str], after: Saved) -> Iterator[None]:
        """Around the second run of hooks whose first run gave `before` and `after`."""
        restored, epoch, states = self._restored, self._trainer.current_epoch, self.loaded_states
        held = _saved({key: {"in_place": True} for key in restored}, self._read(self._places(), restored))
        self.load({key: each for key, each in after.items() if each["epoch"] != epoch})
        with _keeping_states(self._trainer, states), _keeping_weights(self._trainer.lightning_module):
            with _keeping_optimizers(self._trainer):
                self._set_small_values(before, after)
                yield
            self._restored = restored  # A finder among the hooks loads a checkpoint of its own.
            self.load(after)
            self._set({key: {**each, "in_place": after.get(key, each)["in_place"]} for key, each in held.items()})
        self.before, self.loaded_states = before, {}

    @contextlib.contextmanager
    def going_back(self, earlier: Mapping[str, str], saved: Saved) -> Iterator[None]:
        """Sets `earlier` small values. Afterwards those that came from the checkpoint are the checkpoint's again."""
        held = {key: text for key, text in self.small_values().items() if key in earlier and key in self._restored}
        self._set_small_values(earlier, saved)
        yield
        self._set_small_values(held, saved)

    def lost(self, saved: Saved) -> list[str]:
        """The attributes that `saved` could not hold, and that are not as they were. Call it after the hooks."""
        unsaved = [key for key, each in saved.items() if "text" not in each and key not in self._restored]
        now = self._read(self._places(), unsaved) if unsaved else {}
        return [
            key.replace("/", ".")
            for key in unsaved
            if self.after.get(key, saved[key])["epoch"] == saved[key]["epoch"]  # Or a later epoch has made it anew.
            and (key not in now or now[key].digest != saved[key]["digest"])
        ]

    def small_values(self) -> dict[str, str]:
        return attributes.small_values(self._places() | self._checkpointed())

    def _set_small_values(self, texts: Mapping[str, str], saved: Saved) -> None:
        places = self._places() | self._checkpointed()
        attributes.set_small_values(places, texts, saved, self._trainer.strategy.root_device)

    def _places(self) -> dict[str, Attribute]:
        return attributes.places(self._tables())

    def _tables(self) -> dict[str, MutableMapping[str, Any]]:
        """Lightning's own callbacks set up no data, and some know by their state that an epoch has begun already."""
        trainer, module = self._trainer, self._trainer.lightning_module
        callbacks = {f"callback {each.state_key}": each for each in trainer.callbacks if _has_users_hook(each)}
        finetunes = any(hasattr(each, "finetune_function") for each in trainer.callbacks)
        if not (callbacks or finetunes or _has_users_hook(module)):
            return {}
        roots = {"module": module, "datamodule": trainer.datamodule, **callbacks}
        for name, loader in self._loaders().items():
            parts = ("dataset", "sampler", "batch_sampler", "collate_fn")
            roots |= {f"{name}.{part}": getattr(loader, part, None) for part in parts}
        return attributes.tables(roots)

    def _checkpointed(self) -> dict[str, Attribute]:
        trainer, module = self._trainer, self._trainer.lightning_module
        tables: dict[str, MutableMapping[str, Any]] = {}
        for number, config in enumerate(trainer.lr_scheduler_configs):
            tables[f"scheduler {number}"] = vars(config.scheduler)
        for number, group in enumerate(group for each in trainer.optimizers for group in each.param_groups):
            tables[f"group {number}"] = group
        tables["tensor"] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        return attributes.places(tables)

    def _read(self, places: Mapping[str, Attribute], only: Iterable[str] | None = None) -> dict[str, Reading]:
        module = self._trainer.lightning_module
        weights = frozenset(map(id, (*module.modules(), *_weights(module).values())))
        return {key: Reading(places[key].value, weights) for key in (places if only is None else only) if key in places}

    def _set(self, saved: Saved) -> None:
        tables = self._tables()
        places = attributes.places(tables)
        now = self._read(places, saved)
        for key, each in saved.items():
            label, _, name = key.rpartition("/")
            if "text" in each and label in tables and (key not in now or now[key].digest != each["digest"]):
                place = places.get(key, Attribute(tables[label], name))
                attributes.load(place, each, self._trainer.strategy.root_device)


def _has_users_hook(owner: Any) -> bool:
    return not (lightning.defines(owner.on_train_epoch_start) or attributes.is_ours(owner.on_train_epoch_start))


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    return {name for name in {*before, *after} if before.get(name) != after.get(name)}


def _written(before: Mapping[str, Reading], after: Mapping[str, Reading]) -> set[str]:
    return {key for key, now in after.items() if key not in before or not now.same(before[key])}


def _saved(notes: Saved, readings: Mapping[str, Reading]) -> Saved:
    """The smallest come first, until there is no room."""
    room, saved = attributes.MAX_BYTES, {}
    for key in sorted(notes.keys() & readings.keys(), key=lambda key: (readings[key].size, key)):
        saved[key] = {name: each for name, each in notes[key].items() if name != "text"} | readings[key].saved(room)
        room -= readings[key].size * ("text" in saved[key])
    return saved


@contextlib.contextmanager
def _keeping_values(tensors: list[torch.Tensor]) -> Iterator[None]:
    """The copies are on the host, where the checkpoint was a moment ago. A sharded tensor gives this rank's part."""
    parts = [getattr(tensor.data, "_local_tensor", tensor) for tensor in tensors]
    copies = [(part, part.data, part.detach().to("cpu", copy=True)) for part in parts if part.layout == torch.strided]
    yield
    for part, data, values in copies:
        part.data = data if torch.equal(data.cpu(), values) else data.copy_(values)


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers that a checkpoint holds."""
    return {
        f"{path}.{name}": tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and not is_lazy(tensor) and name not in module._non_persistent_buffers_set
    }


@contextlib.contextmanager
def _keeping_weights(model: torch.nn.Module) -> Iterator[None]:
    """By their paths, as in a checkpoint, since the hooks may put a new tensor or layer in place of one."""
    held = _weights(model)
    extras = {
        path: copy.deepcopy(module.get_extra_state())
        for path, module in model.named_modules()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    }
    with _keeping_values(list(held.values())):
        yield
    replaced = [(new, held[path].data) for path, new in _weights(model).items() if held.get(path, new) is not new]
    for new, data in replaced:
        new.data = data
    for path, module in model.named_modules():
        if path in extras:
            module.set_extra_state(extras[path])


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
