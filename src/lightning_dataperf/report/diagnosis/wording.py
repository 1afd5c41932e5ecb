"""Phrases that several findings use."""

from lightning_dataperf.measure.records import Site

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


def name(site: Site) -> str:
    """The function, or the call in it where the function's name says nothing."""
    function = site.where.rpartition(" ")[2] if site.where else None
    if function in ("__getitem__", "__call__", "<lambda>") and site.call and site.call != "time.sleep":
        function = ".".join(site.call.split(".")[-2:])
    elif function == "<module>":
        function = site.inside or site.call
    return f"`{function}`" if function else "this"


def cores(number: float) -> str:
    return f"{round(number, 1):g} core{'' if round(number, 1) == 1 else 's'}"
