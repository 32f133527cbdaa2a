"""95% intervals for means over rows."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Wilson's for values of 0 and 1, which holds near the ends too, and otherwise Student's. One value has none."""
    count = len(values)
    if count < 2:
        return None
    mean = fmean(values)
    if set(values) <= {0, 1}:
        centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
        half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
        return min(mean, max(0.0, centre - half)), max(mean, min(1.0, centre + half))
    from scipy.special import stdtrit  # which takes a while to import

    half = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
    return mean - half, mean + half
