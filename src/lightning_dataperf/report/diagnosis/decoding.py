"""The advice for time spent in an image decoder that `DecodeCache` covers."""

from lightning_dataperf.measure.records import DecodeCacheStats, Profile, Site
from lightning_dataperf.report.diagnosis import wording
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import count, size

_FOR_YOLO = (
    'This is YOLO\'s `cache="ram"`. Leave `cache` out to start at once, or pass `cache="disk"`, which saves a `.npy` '
    "file beside each picture."
)


def how_to_add(report: Report) -> str:
    callback = "" if report.plain_loop else ", or add the callback `DecodeCache()`"
    return f"start the script with `dataperf run --cache`{callback}, which needs no edit to the dataset"


def for_a_loop(report: Report, profile: Profile, site: Site, speed_up: float) -> str:
    """The size is an upper bound, since the sampler may have seen a picture after it became floats."""
    in_pillow = (site.decoder or "").startswith("PIL")  # It keeps three channels in four bytes.
    if all_bytes := profile.decoded_bytes * (4 if in_pillow else 3) // 3 * profile.length:
        disk = f"up to about {size(all_bytes)} of disk for {count(profile.length, 'sample')}"
    else:
        disk = "3 to 4 MB of disk a megapixel"
    gain = f"should make later epochs about {speed_up:.1f}x faster"
    step = f"Decode once: {how_to_add(report)}. It needs {disk}, and {gain}. "
    if in_pillow and any("resize" in f"{each.where} {each.call}".lower() for each in profile.sites):
        step += "If a fixed resize comes first, only the small picture is stored, which takes far less disk and time. "
    return step


def despite_the_cache(cache: DecodeCacheStats) -> str:
    if cache.full:
        return (
            f"The decode cache is full at {size(cache.bytes)}. Raise `max_bytes`, point `cache_dir` at a larger disk, "
            "or resize the pictures straight after Pillow opens them, so that the small ones are stored."
        )
    if cache.bytes:
        return "If the decode cache was still filling, run again: later epochs and runs skip what it has stored."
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
