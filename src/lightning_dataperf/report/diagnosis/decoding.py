"""The advice for time spent in an image decoder that `DecodeCache` covers."""

from lightning_dataperf.measure.records import DecodeCacheStats, Site
from lightning_dataperf.report.diagnosis import wording
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import size

_FOR_YOLO = (
    'This is YOLO\'s `cache="ram"`. Leave `cache` out to start at once, or pass `cache="disk"`, which saves a `.npy` '
    "file beside each picture."
)


def how_to_add(report: Report) -> str:
    callback = "" if report.plain_loop else ", or add the callback `DecodeCache()`"
    return f"start the script with `dataperf run --cache`{callback}, which needs no edit to the dataset"


def stored_bytes(decoded_bytes: int, site: Site) -> int:
    """Pillow keeps three channels in four bytes."""
    return decoded_bytes * 4 // 3 if (site.decoder or "").startswith("PIL") else decoded_bytes


def despite_the_cache(cache: DecodeCacheStats) -> str:
    if cache.full:
        return (
            f"The decode cache is full at {size(cache.bytes)}. Raise `max_bytes`, point `cache_dir` at a larger disk, "
            "or resize the pictures straight after Pillow opens them, so that the small ones are stored."
        )
    if cache.bytes:
        return "Nothing, if the decode cache was still filling: later epochs and runs skip what it has stored."
    return (
        "The decode cache has stored none of these pictures: they decode as quickly as they would be read back, or it "
        "does not cover their format. Store them at the size that you train on."
    )


def for_preload(report: Report, site: Site) -> str:
    if report.decode_cache is not None:
        step = despite_the_cache(report.decode_cache)
    else:
        step = (
            f"Decode once: {how_to_add(report)}. Later starts then skip the decoding in {wording.name(site)}, "
            "for 3 to 4 MB of disk a megapixel. Faster storage will not help."
        )
    is_yolo = (site.where or "").startswith("ultralytics/") and wording.name(site) == "`cache_images`"
    return f"{step} {_FOR_YOLO}" if is_yolo else step
