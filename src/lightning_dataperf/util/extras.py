"""The libraries that only some features need."""

import importlib.util


def require(feature: str, module: str, *extras: str) -> None:
    try:
        found = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        found = None
    if found is None:
        commands = " or ".join(f"pip install '.[{extra}]'" for extra in extras)
        raise ModuleNotFoundError(
            f"{feature} needs `{module}`. In your clone of lightning-dataperf, run: {commands}", name=module
        )
