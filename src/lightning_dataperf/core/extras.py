"""The libraries that only some features need."""

import importlib.util


def require(feature: str, module: str, extra: str) -> None:
    try:
        found = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        found = None
    if found is None:
        raise ModuleNotFoundError(
            f"{feature} needs `{module}`. In your clone of lightning-dataperf, run: pip install '.[{extra}]'",
            name=module,
        )
