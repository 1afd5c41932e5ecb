"""One colour matrix for a video, whichever decoder a clip of it goes through.

DALI converts every video as BT.601, whatever its tag. So on a GPU both decoders do, and a matrix corrects the result.
"""

import numpy as np

_BT601 = (0.299, 0.114)
_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
"""Of red and blue in luma, by FFmpeg's number for the tag: BT.709, FCC, SMPTE 240M and two kinds of BT.2020."""

Matrix = tuple[float, ...]


def correction(tag: int) -> Matrix | None:
    """From RGB that was converted as BT.601 to what this tag means, row by row. `None` if that is the same."""
    if tag not in _WEIGHTS:
        return None
    return tuple((np.linalg.inv(_to_ycbcr(*_WEIGHTS[tag])) @ _to_ycbcr(*_BT601)).ravel().tolist())


def _to_ycbcr(red: float, blue: float) -> np.ndarray:
    luma, (only_red, _, only_blue) = np.array([red, 1 - red - blue, blue]), np.eye(3)
    return np.array([luma, (only_blue - luma) / (2 - 2 * blue), (only_red - luma) / (2 - 2 * red)])
