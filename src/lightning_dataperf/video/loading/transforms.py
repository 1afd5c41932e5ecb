"""Applying the user's DALI operators to batches, with random numbers that a resumed run draws again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.video.loading.memory import HostMemory
from lightning_dataperf.video.loading.pipelines import DaliPipeline

_STEPS_PER_SEED = 32


class Transform(NamedTuple):
    """The user's function, and the argument that gave it."""

    argument: str
    function: Callable[[Any], Any]

    def define(self, gpu: int | None) -> Any:
        """Add its operators to the current pipeline, and return their output."""
        from nvidia.dali import fn, types
        from nvidia.dali.data_node import DataNode

        device = "cpu" if gpu is None else "gpu"
        frames = fn.external_source(name="frames", layout="FHWC", dtype=types.UINT8, device=device, no_copy=gpu is None)
        try:
            result = self.function(frames)
        except (AttributeError, TypeError) as error:
            if "DataNode" not in str(error):
                raise
            fault = f"`{self.argument}` gets no tensor, so it must use DALI's operators (`fn`): {error}"
            raise TypeError(fault) from error
        if not isinstance(result, DataNode):
            raise TypeError(
                f"`{self.argument}` must return the output of one DALI operator, as `lambda frames: fn.flip(frames)` "
                f"does; got {type(result).__name__}."
            )
        seeded = [each for each in _operators(result) if getattr(each, "_init_args", {}).get("seed") not in (None, -1)]
        if seeded and self.argument == "transform":
            raise ValueError(
                f"`transform` gives {seeded[0].schema.OperatorName()} a `seed`, so its random numbers would repeat in "
                f"every {_STEPS_PER_SEED} steps, and on every rank. Remove it: the datamodule's `seed` covers them."
            )
        return result

    def random_operators(self, batch_size: int, gpu: int | None) -> list[str]:
        """The names of the operators that its output depends on and that take a seed."""
        from nvidia.dali import Pipeline

        with Pipeline(batch_size, 1, gpu):
            schemas = [getattr(operator, "schema", None) for operator in _operators(self.define(gpu))]
        return sorted({schema.OperatorName() for schema in schemas if schema and schema.HasRandomSeedArg()})


def _operators(output: Any) -> list[Any]:
    """Those that `output` depends on."""
    nodes, found = [output], {}
    while nodes:
        call = getattr(nodes.pop(), "source", None)
        if call is not None and id(call) not in found:
            found[id(call)] = getattr(call, "_op", None)
            nodes += call.inputs
    return list(found.values())


class TransformRunner:
    """Runs a transform for one pass. DALI seeds a pipeline only as it is built, so one is built every few steps."""

    def __init__(self, transform: Transform, batch_size: int, threads: int, memory: HostMemory, key: int) -> None:
        self.argument, self._transform = transform.argument, transform
        self._batch_size, self._threads, self._memory, self._key = batch_size, threads, memory, key
        self._pipeline: DaliPipeline | None = None

    def run(self, step: int, clips: list[Any]) -> Any:
        """A batch of DALI's, which lasts until the next call. A resumed run first replays the steps since a build."""
        block, done = divmod(step, _STEPS_PER_SEED)
        if self._pipeline is None or not done:
            self.close()
            gpu, seed = self._memory.gpu, shuffle.key_for(self._key, block) >> 2
            self._pipeline = DaliPipeline(
                lambda: self._transform.define(gpu), self._batch_size, self._threads, gpu, seed
            )
            for _ in range(done):
                self._run(self._pipeline, clips[:1] * self._batch_size)
        return self._run(self._pipeline, clips)

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()

    def _run(self, pipeline: DaliPipeline, clips: list[Any]) -> Any:
        """DALI reads a tensor on torch's current stream. On the default one it would queue behind the model."""
        return self._memory.run_synchronised(lambda: pipeline.run(frames=clips))
