"""A stand-in for a loader, through which `.dataset`, `.sampler` and the rest still work."""

from typing import Any

from lightning_dataperf.compat.lightning import TornDownLikeADataLoader


class LoaderProxy(TornDownLikeADataLoader):
    def _expose_state(self) -> None:
        """Lightning decides which loaders go into a checkpoint without asking `__getattr__`, from Python 3.12 on."""
        for name in ("state_dict", "load_state_dict"):
            if hasattr(self.loader, name):
                vars(self)[name] = getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True  # Without this, Python would ask an endless sampler for its length.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "loader" or not hasattr(self.loader, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.loader, name, value)
