"""Phrases that several findings use."""

from lightning_dataperf.measure.records import Competition, Site

DOING = {
    "read": "reading",
    "decode": "decoding",
    "transform": "transforming samples",
    "collate": "collating",
    "sampler": "drawing indices",
    "transport": "carrying batches out of the workers",
    "transfer": "moving batches to the device",
    "start": "starting or stopping the loader",
    "workers": "waiting for workers",
    "import": "importing",
    "gc": "collecting garbage",
    "dataperf": "measuring and tuning",
    "cache": "reading and writing our cache",
    "other": "the loader's own bookkeeping",
}


def doing(site: Site) -> str:
    if site.transform and site.stage == "transform":
        return f"the transform {site.transform}"
    if site.stage == "decode" and "h5py." in f"{site.where} {site.call} {site.inside}".replace("/", "."):
        return "decompressing or copying HDF5 chunks"
    return DOING.get(site.stage, site.stage)


def during(site: Site) -> str:
    """As in "while decoding" or "in the transform Resize"."""
    return f"{'in' if doing(site).startswith('the ') else 'while'} {doing(site)}"


def at(site: Site) -> str:
    """` at data.py:41 load_image, in PIL.Image.open (called from data.py:50 __getitem__)`, as far as that is known."""
    parts = [f" at {site.where}"] * bool(site.where) + [f" in {site.call}"] * bool(site.call)
    parts += [f" down to {site.inside}"] * bool(site.inside)
    return ",".join(parts) + (f" (called from {site.caller})" if site.caller else "")


def competition(others: Competition, of_cores: float) -> str:
    if not others.cores:
        return ""
    named = f", such as {', '.join(others.processes)}" * bool(others.processes)
    return f" Other programs took {others.cores:.1f} of the job's {cores(of_cores)}{named}."


def cores(number: float) -> str:
    return f"{round(number, 1):g} core{'' if round(number, 1) == 1 else 's'}"
