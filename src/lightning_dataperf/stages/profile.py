"""profile_stages."""

import contextlib
import inspect
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.stages import samples, selection
from lightning_dataperf.stages.attribution import FORWARD
from lightning_dataperf.stages.recorder import StageRecorder, frames
from lightning_dataperf.stages.report import StageReport
from lightning_dataperf.stages.rows import OUTSIDE
from lightning_dataperf.stages.selection import StageChoice
from lightning_dataperf.util import arguments, batch, generators
from lightning_dataperf.util.log import listing


def profile_stages(
    model: nn.Module,
    example_input: Any,
    stages: StageChoice = None,
    *,
    name: str = "",
    batch_size: int | None = None,
    warmup: int = 3,
    passes: int = 20,
) -> StageReport:
    """FPS for each stage of a model's forward pass, in eval mode. The model is left exactly as it was.

    Example::

        report = profile_stages(model, torch.randn(1, 3, 320, 320))
        print(report)
        report.save("attempts/float32")

    Args:
        model: On a CPU or a CUDA device.
        example_input: The argument of `forward`. A tuple or dict stands for several, if `forward` takes them.
        stages: Names or patterns such as "backbone.*", or `{label: names}` for groups. A `*` stops at a dot. By
            default the model's children, or those inside a `ModuleList`, a `ModuleDict` or a wrapper.
        name: This attempt's title in a comparison.
        batch_size: The frames in `example_input`. By default the length of its first tensor or list of pictures.
        warmup: Passes that are not measured.
        passes: Passes that are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module; got {model!r:.100}.")
    selection.check(stages)
    asked_size = arguments.optional_whole_number("batch_size", batch_size, 1)
    warmup, passes = arguments.whole_number("warmup", warmup), arguments.whole_number("passes", passes, 1)
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module  # Its own forward would wait for the other ranks.
    cuda = _device(model, example_input)
    compiler = vars(model).get("dynamo_ctx")
    staged: Any = model._orig_mod if compiler else model
    args, kwargs = _as_arguments(staged, example_input)
    size = asked_size or frames(args or kwargs)

    def fresh() -> Any:
        return batch.map_tensors((args, kwargs), torch.clone)  # A model may change its input in place.

    def unprofiled_s() -> float:
        given, named = fresh()
        began = cuda_api.settled_time(cuda)
        model(*given, **named)
        return cuda_api.settled_time(cuda) - began

    with _inference_then_restore(model, cuda):
        recorder = StageRecorder(staged, stages, cuda is not None, compiler)
        weights = samples.extend([], [tensor for tensor in model.parameters() if tensor.ndim > 1][:1])
        recorder.keep_input(example_input)
        with recorder.marks.installed(recorder.keep_output):
            given, named = fresh()
            recorder.keep_output(OUTSIDE, staged(*given, **named))
        for _ in range(warmup):
            unprofiled_s()
        plain_s = []
        for _ in range(passes):
            plain_s.append(unprofiled_s())
            given, named = fresh()
            recorder.begin_pass()
            try:
                with recorder.phase(FORWARD):
                    staged(*given, **named)
                recorder.end_pass(size)
            finally:
                recorder.abandon_pass()
    report = recorder.report()
    report.name, report.weights, report.unprofiled_s = str(name), weights, statistics.median(plain_s)
    if compiler:
        report.notes += ["Each stage was compiled alone, so that they can be told apart. Nothing is fused across them."]
    return report


def _device(model: nn.Module, example_input: Any) -> cuda_api.Cuda | None:
    held = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, held)):
        raise ValueError("`model` has lazy weights, which profiling would set. Run it once first.")
    batch.map_tensors(example_input, lambda tensor: held.append(tensor) or tensor)  # type: ignore[func-returns-value]
    places = list(dict.fromkeys(tensor.device for tensor in held if tensor.device.type != "cpu"))
    if other := [place.type for place in places if place.type != "cuda"]:
        raise ValueError(
            f"torch.profiler cannot time ops on {other[0]!r}. Move `model` and `example_input` to a CPU or a CUDA "
            "device, or give that device's own profile to `StageReport.from_csv`."
        )
    return cuda_api.cuda(places[0]) if places else None


def _as_arguments(model: nn.Module, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(given, (tuple, list, Mapping)):
        return (given,), {}
    spread = ((), dict(given)) if isinstance(given, Mapping) else (tuple(given), {})
    # A list is one argument, as detectors take their images, unless `forward` needs more.
    choices = [((given,), {}), spread] if isinstance(given, list) else [spread, ((given,), {})]
    for args, kwargs in choices:
        try:
            (signature := inspect.signature(model.forward)).bind(*args, **kwargs)
        except (TypeError, ValueError):
            continue
        if args and isinstance(given, Mapping) and (first := next(iter(signature.parameters))) in given:
            unknown = listing([key for key in given if key not in signature.parameters])
            raise TypeError(
                f"`example_input` has {first!r}, as `forward` does, and also {unknown}, which `forward` does not take. "
                "Fix those names, or pass `(example_input,)` if the dict is one argument."
            )
        return args, kwargs
    return choices[0]


@contextlib.contextmanager
def _inference_then_restore(model: nn.Module, cuda: cuda_api.Cuda | None) -> Iterator[None]:
    """Run in eval mode, with no gradients and a fixed seed. Then undo any change to the model or RNGs."""
    modules = list(model.modules())
    modes = [module.training for module in modules]
    held = _reachable([*map(vars, modules), *model.parameters(), *model.buffers()])
    contents = [(each, _contents(each)) for each in held if isinstance(each, (dict, list, deque, set))]
    tensors = [each for each in held if isinstance(each, torch.Tensor) and not each.is_meta]
    values = [(tensor, tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    own = [each for each in held if isinstance(each, generators.TYPES)]
    rng_states = generators.save_all([*own, *([cuda.generator()] if cuda else [])])
    try:
        for module in modules:
            module.training = False  # Not `eval()`, which some models override to merge weights.
        torch.default_generator.manual_seed(0)
        if cuda is not None:
            cuda.generator().manual_seed(0)
        with torch.no_grad():
            yield
    finally:
        generators.restore_all(rng_states)
        for container, before in contents:
            _refill(container, before)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for tensor, data, saved in values:
            if tensor.layout == torch.strided and not tensor.is_quantized:
                if not tensor.is_set_to(data):
                    tensor.data = data
                if not torch.equal(data.cpu(), saved):
                    with torch.inference_mode(data.is_inference()):
                        data.copy_(saved)


def _reachable(roots: list[Any]) -> list[Any]:
    """The roots, and all that is in their built-in containers, at any depth."""
    found: dict[int, Any] = {}
    while roots:
        if id(each := roots.pop()) not in found:
            found[id(each)] = each
            roots += _contents(each) if isinstance(each, (dict, list, deque, set, tuple)) else ()
    return list(found.values())


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    """An unchanged one is left alone, since it may be frozen."""
    if list(map(id, _contents(container))) == list(map(id, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before[::2], before[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(before)
