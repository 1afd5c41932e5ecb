"""The versions of the libraries that a result depends on, for its key."""

import importlib.metadata


def installed(*distributions: str) -> tuple[str | None, ...]:
    """Without importing them, and `None` for one that is missing. Each takes a millisecond, so ask only once."""
    return tuple(map(_version, distributions))


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
