"""Lightning calls this for every Trainer wherever we are installed, so outside `dataperf run` it does nothing."""

from typing import Any

from lightning_dataperf.cli.run import settings


def callbacks() -> list[Any]:
    options = settings.current()
    if options is None:
        return []
    from lightning_dataperf.util.log import warn_fallback

    try:
        from lightning_dataperf import AutoPinMemory, DataTimeMonitor, WorkerTuner
        from lightning_dataperf.compat import lightning
        from lightning_dataperf.measure.sampling.startup import process

        process.has_trainer = True
        monitor = DataTimeMonitor(options.dirpath)
        monitor._by_command = True
        present = lightning.callbacks_of_trainer_being_built()
        for own in present:
            if isinstance(own, WorkerTuner):
                own.ray_address = own.ray_address or options.ray_address
        wanted = [monitor, WorkerTuner(ray_address=options.ray_address), AutoPinMemory()] if options.tune else [monitor]
        return [callback for callback in wanted if not any(isinstance(other, type(callback)) for other in present)]
    except Exception as error:
        warn_fallback("`dataperf run` could not add its callbacks, and the run goes on without them", error)
        return []
