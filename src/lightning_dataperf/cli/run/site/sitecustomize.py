"""Python runs this as it starts, in the processes of `dataperf run` alone: only they have this folder on their path."""


def _start() -> None:
    import importlib
    import json
    import os
    import sys

    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # The one that we have shadowed.
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        if json.dumps(sys.prefix) in os.environ.get("LIGHTNING_DATAPERF_RUN", ""):  # Else another Python environment.
            from lightning_dataperf.cli.run.boot import boot

            boot()


_start()
