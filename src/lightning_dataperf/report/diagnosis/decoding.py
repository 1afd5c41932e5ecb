"""The advice for an image decoder in a preload, or under a decode cache that is on already."""

from lightning_dataperf.measure.records import DecodeCacheStats, Site
from lightning_dataperf.report.diagnosis import terms, wording
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import size


def despite_the_cache(cache: DecodeCacheStats) -> str:
    if cache.full:
        return (
            "Raise `max_bytes` or `--cache-size`, with `cache_dir` on a disk that has room. "
            f"The decode cache is full at {size(cache.bytes)}."
        )
    if cache.bytes:
        return "If the decode cache was still filling, run again: later epochs and runs skip what it has stored."
    return (
        "Store the pictures at the size that you train on. The decode cache has stored none of them: they decode as "
        "quickly as they would be read back, or it does not cover their format."
    )


def for_preload(report: Report, site: Site) -> str:
    if report.decode_cache is not None:
        return despite_the_cache(report.decode_cache)
    is_yolo = (site.where or "").startswith("ultralytics/") and wording.name(site) == "`cache_images`"
    preload = '`cache="ram"`' if is_yolo else wording.name(site)
    return (
        f"Decode once: {terms.add_decode_cache(report)}. Later starts then skip the decoding in {preload}, "
        "for 3 to 4 MB of disk a megapixel. Faster storage will not help."
    )
