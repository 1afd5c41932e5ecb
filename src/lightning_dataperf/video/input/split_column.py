"""One file list for several splits, with a column that says which each row is for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from lightning_dataperf.util.log import count, listing
from lightning_dataperf.video.input.columns import Columns
from lightning_dataperf.video.input.listing import Listing

_NAMES = {"train_files": "train", "val_files": "val|dev", "test_files": "test"}
"""How the name of each argument's split begins."""


def leave_out_others(argument: str, found: Listing, named: Columns, lines: Iterable[tuple[int, str]]) -> None:
    """A list is taken whole for prediction, or if it holds just one split."""
    by_name = defaultdict(list)
    for line, text in lines:
        if not text.lstrip().startswith("#"):
            by_name[unicodedata.normalize("NFKC", named.split_name(text)).lower()].append(line)
    names = sorted(by_name)
    if argument not in _NAMES or len(names) < 2:
        return
    others = [name for name in names if not re.match(_NAMES[argument], name)]
    column = f"`{named.headings[named.places['split']]}`"
    if others == names:
        raise ValueError(
            f"{found.title} has no row for `{argument}`: its {column} holds {listing(names)}. Give that split a list "
            'of its own, or take every row with `columns={"split": None}`.'
        )
    if others:
        found.other_splits = [line for name in others for line in by_name[name]]
        found.notes.append(f"Left out {count(len(found.other_splits), 'row')} whose {column} is {listing(others)}.")
