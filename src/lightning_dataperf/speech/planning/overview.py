"""The table of the training mix and the warnings about it, shown at set-up."""

import numpy as np

from lightning_dataperf.speech.input.corpus import Corpus
from lightning_dataperf.speech.options import MixOptions
from lightning_dataperf.speech.planning import packing
from lightning_dataperf.speech.planning.groups import ONE_GROUP
from lightning_dataperf.speech.planning.index_plan import IndexPlan
from lightning_dataperf.speech.planning.stream_plan import StreamPlan
from lightning_dataperf.util.log import count, table

MAX_ROWS = 200
_HEADER = ["group", "cuts", "hours", "share of cuts", "share of audio", "passes an epoch"]
_NOTICEABLE = 0.98


def lines(plan: IndexPlan | StreamPlan, steps: int, world_size: int) -> list[str]:
    order = np.argsort(-plan.shares, kind="stable")
    if isinstance(plan, StreamPlan):
        rows = [[plan.names[group], "?", "?", f"{plan.shares[group]:.1%}", "?", "?"] for group in order[:MAX_ROWS]]
        notes = left_out_notes(plan.mix.corpus)
    else:
        groups, audio = plan.groups, plan.groups.audio_shares(plan.shares)
        passes = plan.shares * plan.cuts_per_batch * steps * world_size / groups.sizes
        figures = (groups.sizes, groups.seconds / 3600, plan.shares, audio, passes)
        styles = (",", ",.2f", ".1%", ".1%", ",.2f")
        rows = [[plan.names[at], *map(format, (each[at] for each in figures), styles)] for at in order[:MAX_ROWS]]
        notes = [f"The duration filters left out {count(groups.filtered, 'cut')}."] * bool(groups.filtered)
        notes += left_out_notes(groups.corpus)
        notes += ["No cut has a group of its own, so all are in one."] * (plan.names == [ONE_GROUP])
    if len(order) > MAX_ROWS:
        notes.insert(0, f"And {len(order) - MAX_ROWS:,} more groups, with {plan.shares[order[MAX_ROWS:]].sum():.1%}.")
    ranks = f" on each of {world_size} ranks" * (world_size > 1)
    return [f"The training mix, in epochs of {count(steps, 'step')}{ranks}:", *table([_HEADER, *rows]), *notes]


def left_out_notes(corpus: Corpus | None) -> list[str]:
    left_out = corpus.left_out.items() if corpus else ()
    return [f"Left out for `{field}`: {count(rows, 'row')}." for field, rows in left_out]


def plan_warnings(plan: IndexPlan, options: MixOptions) -> list[str]:
    """Warnings about shares that cannot be reached, high padding, duplicate cuts and fixed augmentation."""
    found, wanted, reached = [], plan.wanted, plan.shares
    if options.by_duration:
        wanted, reached = plan.groups.audio_shares(wanted), plan.groups.audio_shares(reached)
    short = np.flatnonzero(plan.shares < plan.wanted * _NOTICEABLE)
    if len(short):
        each = [
            f"{plan.names[group]!r} has {count(plan.groups.sizes[group], 'cut')}, and can reach at most "
            f"{reached[group]:.1%}, not {wanted[group]:.1%}"
            for group in short[np.argsort((reached - wanted)[short])][:5]
        ]
        found.append(
            f"No batch holds a cut twice, so {count(len(short), 'share')} cannot be reached: {'; '.join(each)}. "
            "The other groups take the rest. Lower the weight or `max_duration`."
        )
    if plan.padding > packing.PADDING_LIMIT:
        found.append(
            f"Padding is about {plan.padding:.0%}, since few cuts are alike in length. A lower `max_duration` helps."
        )
    if plan.duplicates is not None and (twice := _listed_twice(plan)):
        found.append(
            f"{count(len(twice), 'cut')} came with the ID and duration of another in the same group, as in "
            f"{plan.corpus.name(twice[0])}. Each is used, and never in one batch. Is a manifest listed twice?"
        )
    if plan.corpus.drawn_once:
        found.append(
            f"{plan.corpus.drawn_once[0]} has a random `map`, `filter` or `mix`. Batches are planned ahead, so it runs "
            "once, and every epoch gets the same result. Move it to `dataset`, as with `cut_transforms=[CutMix(...)]`."
        )
    return found


def _listed_twice(plan: IndexPlan) -> list[int]:
    members = plan.groups.members
    rows = plan.corpus.rows[["key", "duration", "label"]][members]
    return list(members[1:][rows[1:] == rows[:-1]])
