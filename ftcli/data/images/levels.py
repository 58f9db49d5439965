"""Scales the values of an image that has more than 8 bits to the levels 0 to 255.

A file's type does not say which value is white: a 16-bit file may hold 12 bits, and a float file 0 to 255 or metres. So
the usual scales are tried in turn, the type's first. If none shows the picture, its values are stretched to fit.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

NEARLY_BLACK = 64  # a picture with no brighter level is too dark
_LEAST_CONTRAST = 16  # levels
_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_OVERSHOOT = 0.1  # the share of a scale by which values may pass its ends, as they do after resampling
STRAY = 0.001  # the share of the values at each end that may be faulty pixels
_NO_DATA_BELOW = -998  # maps and scans mark missing pixels with -999, -9999 or the type's extreme


def in_256_levels(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scales grey or colour values to the levels 0 to 255. NaN becomes black, unless the rest is black too."""
    nominal_white = 1 if values.dtype.kind == "f" else _WHITES[-1]
    black, white = _scale(values[np.isfinite(values)], nominal_white)
    if black:
        values = values.astype(np.float64) - black
    with np.errstate(over="ignore"):
        levels = (values * (255 / (white - black))).round().clip(0, 255)
    is_missing = np.isnan(levels)
    levels[is_missing] = 0
    if not levels.any():
        levels[is_missing] = 255
    return np.asarray(levels, np.uint8)


def _scale(values: NDArray[Any], nominal_white: int) -> tuple[float, float]:
    """Chooses the values that become black and white."""
    if not values.size:
        return 0, nominal_white
    values = _without_no_data(values)
    darkest, brightest = float(values.min()), float(values.max())
    low, high = np.quantile(values, [STRAY, 1 - STRAY], method="nearest").tolist()
    if low == high:  # the few other values are the picture
        low, high = darkest, brightest

    for white in (nominal_white, *_WHITES):
        holds_values = -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white
        contrast = (min(brightest, white) - max(darkest, 0)) * 255 / white
        shows_picture = contrast >= _LEAST_CONTRAST and high * 255 / white > NEARLY_BLACK
        if holds_values and (shows_picture or low == high):
            return 0, white
    if low == high:
        return 0, nominal_white
    return low, high


def _without_no_data(values: NDArray[Any]) -> NDArray[Any]:
    """Leaves out a lowest or highest value that lies far from both the usual scales and the rest of the picture."""
    lowest, highest = float(values.min()), float(values.max())
    rest = values
    if lowest < _NO_DATA_BELOW:
        rest = rest[rest > lowest]
    if highest > _WHITES[-1]:
        rest = rest[rest < highest]
    if not rest.size:
        return values
    spread = float(rest.max()) - float(rest.min())
    if 0 < 2 * spread < highest - lowest:
        return rest
    return values
