"""`python script.py (SCRIPT | -m MODULE) ARGS` does what Python would do with those words, but inside `try`.

That is how the report learns of a failing `sys.exit`: Python gives the exit code to no exit handler.
"""

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType


def _run() -> None:
    words = sys.orig_argv[-len(sys.argv) :] = sys.argv[1:]
    is_module = words[0] == "-m"
    sys.argv[:] = ["-m", *words[2:]] if is_module else words
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
    if "__mp_main__" in sys.modules:  # By this name, `multiprocessing` finds the classes of what a child sends back.
        sys.modules["__mp_main__"] = main
    try:
        if is_module:
            runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]  # It is what `python -m` calls.
        else:
            path = os.path.join(os.getcwd(), words[0])
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with open(path, "rb") as file:
                code = compile(file.read(), path, "exec")
            exec(code, vars(main))
    except SystemExit as error:
        from lightning_dataperf.cli.run import boot

        boot.exit_code = error.code
        raise
    except BaseException as error:
        _leave_out_of_the_traceback(error.__traceback__)
        raise


def _leave_out_of_the_traceback(ours: TracebackType | None) -> None:
    hook, scripts = sys.excepthook, ours and ours.tb_next
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(scripts), scripts)


if __name__ == "__main__":
    __name__ = "lightning_dataperf.cli.run.script"  # So that stack sampling does not take this file for the user's.
    _run()
