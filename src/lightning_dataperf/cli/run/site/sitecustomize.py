"""Python runs this as it starts, in the processes of `dataperf run` alone: only they have this folder on their path.

It may be the Python of another environment, of any version, so this file needs nothing but the standard library.
"""

import importlib
import json
import os
import sys

_TOLD = "LIGHTNING_DATAPERF_UNMEASURED"


def _start() -> None:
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
        if "LIGHTNING_DATAPERF_RUN" in os.environ:
            _boot(*json.loads(os.environ["LIGHTNING_DATAPERF_RUN"])[3:5])


def _boot(command_pid: int, command_prefix: str) -> None:
    try:
        from lightning_dataperf.cli.run.boot import boot
    except Exception:
        notice = _Unmeasured(command_prefix)
        if os.getpid() == command_pid:
            notice.say()
        else:
            sys.meta_path.insert(0, notice)
    else:
        boot()


class _Unmeasured:
    """Says once that this environment lacks us. As an import hook that finds nothing, it waits for torch to train."""

    def __init__(self, command_prefix: str) -> None:
        self._command_prefix, self._hooked = command_prefix, False

    def find_spec(self, *arguments: object) -> None:
        hook = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None)
        if hook is not None and not self._hooked:
            self._hooked = True
            hook(self.say)

    def say(self, *arguments: object) -> None:
        if os.environ.get(_TOLD) != sys.prefix and os.environ.get("LOCAL_RANK", "0") == "0":
            os.environ[_TOLD] = sys.prefix  # For the processes that this one starts, too.
            sys.stderr.write(
                f"[dataperf] {sys.argv[0]} runs unmeasured: lightning-dataperf is installed in {self._command_prefix}, "
                f"and not in {sys.prefix}. Install it there too.\n"
            )


_start()
