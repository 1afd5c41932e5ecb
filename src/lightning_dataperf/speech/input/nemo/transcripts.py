"""A NeMo row's transcript, which may be in one of several fields, or in a file of its own."""

from collections.abc import Mapping
from typing import Any

from lightning_dataperf.speech.input import paths
from lightning_dataperf.util import csv_files


def read(fields: Mapping[str, Any], text_field: str, folder: str) -> str | None:
    """In NeMo's order. A `text_field` of the user's may hold a translation, so no other field stands in for it."""
    text = fields.get(text_field)
    if text is None and text_field == "text":
        path = fields.get("text_filepath")
        text = fields.get("normalized_text") if path is None else _from_file(paths.located(str(path), folder))
    if isinstance(text, list) and all(isinstance(span, dict) and "str" in span for span in text):
        return " ".join(str(span["str"]).strip() for span in text)  # Code-switched speech has a span a language.
    if isinstance(text, (list, dict)):
        raise ValueError(f'its `{text_field}` is neither text nor a list of {{"lang": ..., "str": ...}}')
    return None if text is None else str(text)


def _from_file(path: str) -> str:
    try:
        with csv_files.open_text(path, "Fix its `text_filepath`") as file:
            return " ".join(filter(None, map(str.strip, file)))
    except OSError as error:
        raise ValueError(f"its `text_filepath`, {path}, cannot be read: {error.strerror}") from None
