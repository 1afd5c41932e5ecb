"""What we know of Hugging Face's accelerate. Nothing here imports it."""

from types import FrameType
from typing import Any


def is_preparing(frame: FrameType) -> bool:
    """Whether `frame` is `Accelerator.prepare`, which passes over any loader that is no DataLoader in silence."""
    return frame.f_globals.get("__name__") == "accelerate.accelerator" and "prepare" in frame.f_code.co_name


def is_prepared(loader: Any) -> bool:
    return any(base.__module__ == "accelerate.data_loader" for base in type(loader).__mro__)


def keeps_own_state(loader: Any) -> bool:
    """Whether a loader has a `state_dict`. All of accelerate's have the method, and it works only on request."""
    return hasattr(loader, "state_dict") and bool(getattr(loader, "use_stateful_dataloader", True))
