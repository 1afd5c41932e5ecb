"""NeMo's `channel_selector`: one channel of a recording, several, or their average."""

import io
from typing import Any

FIELD, AVERAGE = "channel_selector", "average"
Selector = int | list[int] | str | None


def fault(selector: object) -> str | None:
    """lhotse loads channels in the file's order, so a list in any other is refused."""
    numbers: list[Any] = selector if isinstance(selector, list) and selector else [selector]
    # pandas writes 1.0 in a column that has gaps.
    are_channels = all(type(number) in (int, float) and number >= 0 and number % 1 == 0 for number in numbers)
    if selector in (None, AVERAGE) or (are_channels and numbers == sorted(set(numbers))):
        return None
    return f'its `{FIELD}` must be a channel from 0, a rising list of them, or "{AVERAGE}"; got {selector!r:.100}.'


def id_suffix(selector: Selector) -> str:
    """The two sides of a call are two cuts."""
    if selector is None or isinstance(selector, str):
        return ""
    return "".join(f"-ch{number}" for number in _as_list(selector))


def selected(recording: Any, selector: Selector) -> list[int]:
    if selector is None or isinstance(selector, str):
        return list(recording.channel_ids)
    if max(_as_list(selector)) >= recording.num_channels:
        raise ValueError(f"its `{FIELD}` is {selector}, and the file's last channel is {recording.num_channels - 1}")
    return _as_list(selector)


def averaged(recording: Any, start: float, duration: float) -> Any:
    """That part of the recording, as a mono one in memory."""
    import soundfile
    from lhotse import Recording

    samples, file = recording.load_audio(offset=start, duration=duration).mean(axis=0), io.BytesIO()
    soundfile.write(file, samples, recording.sampling_rate, "FLOAT", format="WAV")
    return Recording.from_bytes(file.getvalue(), recording.id)


def _as_list(selector: int | list[int]) -> list[int]:
    return list(map(int, selector if isinstance(selector, list) else [selector]))
