"""Both Lightning namespaces, and every private attribute of Lightning that we touch.

Nothing here imports Lightning until it is called, so `TunedLoader` in a plain loop never pays for it.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

Wrapper = Callable[..., Any]
"""Called with the wrapped function, then that function's arguments."""


class Patcher(Protocol):
    """Wraps methods, and knows how to unwrap them."""

    def wrap(self, target: Any, name: str, wrapper: Wrapper, outermost: bool = False) -> None: ...


_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")
_HUBS = ("Trainer", "LightningModule", "LightningDataModule", "Callback")

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")

SET_AS_A_RUN_BEGINS = "log_dict"
"""Lightning sets this on each callback before `prepare_data`, which is earlier than any callback hook."""

LOADING_STAGES = {
    "__next__": "other",
    **dict.fromkeys(("setup_data", "_request_dataloader", "__iter__"), "start"),
    **dict.fromkeys(
        ("_on_before_batch_transfer", "batch_to_device", "convert_input", "move_data_to_device"), "transfer"
    ),
}
"""The stage of loading that a stack is in, by the name of a function of Lightning's in it."""

STARTUP_PHASES = {
    "prepare_data": "prepare_data",
    "_call_setup_hook": "setup",
    "_run_sanity_check": "sanity_check",
    "_request_dataloader": "dataset",
}
"""The phase of start-up that a stack is in, by the name of a function of Lightning's in it."""

RUN_FUNCTION = "_call_and_handle_interrupt"
"""In every stack that is inside `fit`, `validate`, `test` or `predict`."""

PROGRESS_PROPERTIES = ("current_epoch", "global_step", "training", "validating", "testing", "sanity_checking")
"""What a dataset or `collate_fn` may read from a trainer or module, and which changes as the run goes on."""


def bases(name: str) -> tuple[type, ...]:
    """Each namespace checks callbacks and datamodules against its own base class, so ours derive from both."""
    # The namespace that is imported last takes over the logger that both use. That must stay the user's choice.
    shared: Any = importlib.import_module("lightning_utilities.core.rank_zero")
    users_logger = shared.log if any(name in sys.modules for name in _NAMESPACES) else None
    found = []
    with contextlib.suppress(ImportError):
        found.append(getattr(importlib.import_module(_NAMESPACES[1]), name))
    found.insert(0, getattr(importlib.import_module(_NAMESPACES[0]), name))
    shared.log = users_logger or shared.log
    return tuple(dict.fromkeys(found))


def datamodule_base(trainer: Any) -> Any:
    """`LightningDataModule`, from the trainer's own namespace."""
    old = sys.modules.get(_NAMESPACES[1])
    return (old if old and isinstance(trainer, old.Trainer) else sys.modules[_NAMESPACES[0]]).LightningDataModule


def hub_types() -> tuple[type, ...]:
    """`Trainer` and the classes that refer to one, from the namespaces that have been imported."""
    loaded = [sys.modules[name] for name in _NAMESPACES if name in sys.modules]
    return tuple(getattr(module, name) for module in loaded for name in _HUBS if hasattr(module, name))


def attached_trainer(hub: Any) -> Any:
    return vars(hub).get("_trainer") or vars(hub).get("trainer")


def identity(trainer: Any) -> str:
    """A token for this trainer. Unlike `id`, it is never reused for a later one."""
    return str(vars(trainer).setdefault("_dataperf_identity", uuid.uuid4().hex))


def loops(trainer: Any) -> dict[str, Any]:
    """The loops that the current `fit`, `validate`, `test` or `predict` call runs, by our names for them."""
    function = trainer.state.fn.value
    if function == "fit":
        return {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
    return {"val" if function == "validate" else function: getattr(trainer, f"{function}_loop")}


def is_running(trainer: Any) -> bool:
    return bool(trainer.state.status == "running")


def is_fitting(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn == "fit"


def is_evaluating(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn != "fit"


def data_ranks(trainer: Any) -> tuple[int, int]:
    """The ranks that get different data. Under tensor parallelism there are fewer of them than processes."""
    sharding = getattr(trainer, "distributed_sampler_kwargs", None) or {}
    return sharding.get("rank", trainer.global_rank), sharding.get("num_replicas", trainer.world_size)


def step_is_unfinished(trainer: Any) -> bool:
    """Whether a checkpoint that is saved now would take the latest training step again."""
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(counts.ready > counts.processed)


def count_the_saved_step(patches: Patcher, trainer: Any) -> None:
    """Lightning 2.4 forgets that the step which ended in a checkpoint was taken, and so adds one to that epoch."""
    loop = trainer.fit_loop.epoch_loop

    def reset(inner: Callable[[], None]) -> None:
        counts = loop.batch_progress
        if loop.restarting and counts.current.processed > counts.current.completed:
            counts.increment_completed()
        inner()

    if not hasattr(loop, "restarted_on_train_batch_end"):
        patches.wrap(loop, "reset", reset)


def wrap_step_logging(patches: Patcher, trainer: Any, wrapper: Wrapper) -> None:
    """The end of each training step, for a datamodule, which has no hook there."""
    patches.wrap(trainer._logger_connector, "update_train_step_metrics", wrapper)


def keep_uneven_means_exact(patches: Patcher, trainer: Any) -> None:
    """`self.log(sync_dist=True)` averages the ranks' sample counts as integers, and so turns 31 samples into 30."""

    results = functools.partial(type(trainer)._results.fget, trainer)  # If it has moved, we fail now and not in a step.

    def on_batch_end(inner: Callable[[], None]) -> None:
        for metric in (results() or {}).values():
            if (count := getattr(metric, "cumulated_batch_size", None)) is not None and not count.is_floating_point():
                metric.cumulated_batch_size = count.float()
        inner()

    patches.wrap(trainer._logger_connector, "on_batch_end", on_batch_end)


def logs_this_step(trainer: Any) -> bool:
    loop = trainer.fit_loop.epoch_loop
    return bool(
        loop._is_training_done or (trainer._logger_connector.should_update_logs and not loop._should_accumulate())
    )


def current_loop(trainer: Any) -> str:
    stage = trainer.state.stage.value
    return "val" if stage in ("sanity_check", "validate") else str(stage)


def callbacks_of_trainer_being_built() -> list[Any]:
    """Found through the call stack, since Lightning passes no arguments to an entry point."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    return list(frame.f_locals["self"].trainer.callbacks) if frame else []


def loader_name(loop: str, index: int) -> str:
    return f"{loop}[{index}]" if index else loop


def step_loop(name: str, loop: Any) -> Any:
    return loop.epoch_loop if name == "train" else loop


def wrap_timing_points(patches: Patcher, name: str, loop: Any, start: Wrapper, fetch: Wrapper, step: Wrapper) -> None:
    """Public hooks miss a sampler that is slow in `iter()` and count other callbacks, so we time these instead."""
    inner = step_loop(name, loop)
    patches.wrap(loop, "setup_data", start, outermost=True)
    patches.wrap(inner, "on_run_start" if name == "train" else "reset", start)
    patches.wrap(inner, "_on_before_fetch", fetch)
    patches.wrap(inner, {"train": "advance", "predict": "_predict_step"}.get(name, "_evaluation_step"), step)


def wrap_fetch_end(patches: Patcher, name: str, loop: Any, wrapper: Wrapper) -> None:
    patches.wrap(step_loop(name, loop), "_on_after_fetch", wrapper)


def training_batches(trainer: Any) -> int:
    """Batches trained on in the whole run. `global_step` will not do, since it counts optimiser steps."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def batches_into_epoch(trainer: Any) -> int:
    """Zero as an epoch begins, unless the run resumed in the middle of it."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def batch_limit(name: str, loop: Any, index: int) -> float:
    """How many batches Lightning will ask of a loader in the pass that is starting."""
    if name == "train":
        trainer = loop.trainer
        steps_left = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        return float(min(loop.max_batches - batches_into_epoch(trainer), steps_left * trainer.accumulate_grad_batches))
    return float(loop.max_batches[index]) if loop._combined_loader._mode == "sequential" else math.inf


def step_name(loop: str) -> str:
    return {"train": "training_step", "val": "validation_step"}.get(loop, f"{loop}_step")


def uses_torch_profiler(trainer: Any) -> bool:
    return any(kind.__name__ == "PyTorchProfiler" for kind in type(trainer.profiler).__mro__)


def step_fetches_for_itself(trainer: Any, name: str) -> bool:
    """Whether the step takes `dataloader_iter`. Then Lightning moves no batch to the device."""
    return "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, step_name(name))).parameters


def last_fetched(trainer: Any, name: str) -> Any:
    """The batch that a step last took from its `dataloader_iter`."""
    return loops(trainer)[name]._data_fetcher._batch


def progress(trainer: Any, name: str) -> tuple[int, int | None]:
    """Batches done and batches in all, if that is known: over the whole run for training, else for this pass."""
    loop = loops(trainer)[name]
    counts = step_loop(name, loop).batch_progress
    if name != "train":
        done, total = counts.current.processed, sum(loop.max_batches)
    else:  # Not `estimated_stepping_batches`, which can set up the data again.
        done = counts.total.processed
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
        steps = trainer.max_steps if trainer.max_steps > 0 else math.inf
        total = min(epochs * loop.max_batches, steps * trainer.accumulate_grad_batches)
    return int(done), int(total) if math.isfinite(total) else None


def wrap_loaders(patches: Patcher, trainer: Any, replace: Callable[[str, int, Any], Any], outermost: bool) -> None:
    """Offer each loader to `replace(loop name, index, loader)`, after Lightning has sharded it. `None` keeps it."""
    current: list[tuple[str, Iterator[int]]] = []

    def setup_data(name: str, inner: Callable[[], None]) -> None:
        current.append((name, itertools.count()))
        try:
            inner()
        finally:
            current.pop()

    def process_dataloader(inner: Callable[[Any], Any], dataloader: Any) -> Any:
        loader = inner(dataloader)
        replacement = replace(current[-1][0], next(current[-1][1]), loader) if current else None
        return loader if replacement is None else replacement

    for name, loop in loops(trainer).items():
        patches.wrap(loop, "setup_data", functools.partial(setup_data, name))
    patches.wrap(trainer.strategy, "process_dataloader", process_dataloader, outermost)


def restore_loaders(trainer: Any, *proxies: type) -> None:
    """Take our proxies out again. Lightning stores them in the user's own `CombinedLoader`, which outlives the run."""
    for loop in loops(trainer).values():
        if (combined := loop._combined_loader) is not None:
            combined.flattened = [loader.loader if type(loader) in proxies else loader for loader in combined.flattened]


class TornDownLikeADataLoader:
    """At the end of a run Lightning stops a loader's workers through its `_iterator`, which it then sets to `None`."""

    loader: Any

    def _torn_down(self) -> None:
        pass

    @property
    def _iterator(self) -> Any:
        return getattr(self.loader, "_iterator", None)

    @_iterator.setter
    def _iterator(self, value: Any) -> None:
        if hasattr(self.loader, "_iterator"):
            self.loader._iterator = value
        self._torn_down()

    @_iterator.deleter
    def _iterator(self) -> None:
        self._iterator = None


def trainer_probing(frame: FrameType) -> Any:
    """The trainer, if `frame` is Lightning calling `iter()` only as a type check. It skips that for DataLoaders."""
    if frame.f_code.co_name == "_check_dataloader_iterable" and frame.f_back is not None:
        return frame.f_back.f_locals.get("trainer")
    return None


def skip_worker_advice(patches: Patcher, trainer: Any, is_tuned: Callable[[Any], bool]) -> None:
    """Lightning warns of a DataLoader with few workers."""

    def check(inner: Callable[..., None], trainer: Any, dataloader: Any, name: str) -> None:
        if not is_tuned(dataloader):
            inner(trainer, dataloader, name)

    patches.wrap(sys.modules[type(trainer._data_connector).__module__], "_worker_check", check)


def hide_loader_states(patches: Patcher, trainer: Any, proxy: type) -> None:
    """Lightning saves the state of every loader that has one, and then refuses that checkpoint for any other loader."""
    if not vars(trainer.fit_loop).get("_dataperf_hides_states"):
        trainer.fit_loop._dataperf_hides_states = True
        for name in ("on_save_checkpoint", "_load_combined_loader_states"):
            patches.wrap(trainer.fit_loop, name, functools.partial(_without_proxies, trainer.fit_loop, proxy))


def _without_proxies(loop: Any, proxy: type, inner: Callable[[], Any]) -> Any:
    if (combined := loop._combined_loader) is None:
        return inner()
    loaders = combined._flattened
    combined._flattened = [each.loader if issubclass(type(each), proxy) else each for each in loaders]
    try:
        return inner()
    finally:
        combined._flattened = loaders


def local_ranks(trainer: Any) -> int:
    """Under Ray, `num_nodes` stays 1 however many there are, so the launcher's own count comes first."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(told if told.isdecimal() else trainer.world_size // trainer.num_nodes), 1)


def shards_loaders(trainer: Any) -> bool:
    connector = trainer._accelerator_connector
    return bool(connector.use_distributed_sampler and connector.is_distributed and trainer.world_size > 1)


def logger_step_reader(trainer: Any) -> Callable[[], int]:
    return functools.partial(getattr, trainer.fit_loop.epoch_loop, "_batches_that_stepped")


def progress_bar_metrics(trainer: Any) -> dict[str, Any]:
    """Writing here and through `publish_metrics` avoids a millisecond a step in `log_dict`."""
    metrics: dict[str, Any] = trainer._logger_connector._progress_bar_metrics
    return metrics


def publish_metrics(trainer: Any, metrics: dict[str, Any]) -> None:
    trainer._logger_connector._callback_metrics.update(metrics)
    trainer._logger_connector._logged_metrics.update(metrics)


def print_above_bar(trainer: Any, line: str) -> None:
    if hasattr(trainer.progress_bar_callback, "init_train_tqdm"):
        importlib.import_module("tqdm.auto").tqdm.write(line)
    else:  # Rich moves ordinary output above its bar by itself.
        print(line, flush=True)


def transfer_is_plain(trainer: Any) -> bool:
    """Whether a batch that is already on the device goes through Lightning's transfer like one that is not."""
    return defines(type(trainer.strategy).batch_to_device) and all(
        defines(getattr(owner, hook))
        for owner in (trainer.lightning_module, trainer.datamodule)
        if owner is not None
        for hook in _TRANSFER_HOOKS
    )


def move_to_device(batch: Any, device: Any) -> Any:
    from lightning.fabric.utilities import move_data_to_device

    return move_data_to_device(batch, device)


def send_to_launcher(patches: Patcher, trainer: Any, key: str, make_result: Callable[[], Any]) -> None:
    """Under `ddp_spawn` and `ddp_fork`, have rank 0 send `make_result()` to the process that called `fit`."""
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        patches.wrap(launcher, "get_extra_results", lambda inner, *args: {**inner(*args), key: make_result()})


def unwrap_fabric(loader: Any) -> tuple[Any, Any] | None:
    """The DataLoader and device inside what `fabric.setup_dataloaders` returned; `None` for anything else."""
    return (loader._dataloader, loader.device) if type(loader).__name__ == "_FabricDataLoader" else None


def defines(thing: Any) -> bool:
    """Whether Lightning defines this class, function or property."""
    thing = thing.fget if isinstance(thing, property) else thing
    package = (getattr(thing, "__module__", None) or "").partition(".")[0]
    return package in PACKAGES


def seeds_only(worker_init_fn: Any) -> bool:
    """Whether this is the function that `seed_everything(workers=True)` gives to loaders."""
    return defines(getattr(worker_init_fn, "func", worker_init_fn))


def inner_batch_sampler(sampler: Any) -> Any:
    """Lightning wraps batch samplers for `predict`, to record their indices."""
    return sampler._batch_sampler if type(sampler).__name__ == "_IndexBatchSamplerWrapper" else sampler


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    for sampler in {id(sampler): sampler for sampler in samplers}.values():
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)
