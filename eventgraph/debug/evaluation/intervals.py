"""95% confidence intervals for small samples."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, stdev

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_FIRST_T = (12.706, 4.303, 3.182, 2.776)
"""Student's t by degrees of freedom. From the fifth on, a series is exact to two decimals."""


def mean_interval(samples: Sequence[float]) -> Interval | None:
    """Student's interval. One sample gives none."""
    if len(samples) < 2:
        return None
    mean, margin = fmean(samples), _t(len(samples) - 1) * stdev(samples) / sqrt(len(samples))
    return mean - margin, mean + margin


def rate_interval(samples: Sequence[float]) -> Interval:
    """Wilson's interval for a share, which stays wide where a few samples all agree."""
    count, share = len(samples), fmean(samples)
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = _Z * sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


def _t(degrees: int) -> float:
    if degrees <= len(_FIRST_T):
        return _FIRST_T[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / float(degrees**power) for power, term in enumerate(terms, 1))
