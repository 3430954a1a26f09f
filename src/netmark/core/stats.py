"""The mathematics behind verdicts. Everything is computed in log space, base 10."""

import math

import numpy as np
from numpy.typing import NDArray

DEFAULT_ALPHA = 1e-6
SMALLEST_LOG10_TAIL = -300
"""Counted tails stop here, before floats run out."""
_AMPLE = 7  # powers of ten beyond the level


def binomial_tail(hits: int, trials: int, chance: float) -> float:
    """log10 of the probability of at least `hits` successes."""
    if hits <= 0 or chance >= 1:
        return 0.0
    terms = [
        math.lgamma(trials + 1)
        - math.lgamma(k + 1)
        - math.lgamma(trials - k + 1)
        + k * math.log(chance)
        + (trials - k) * math.log1p(-chance)
        for k in range(hits, trials + 1)
    ]
    top = max(terms)
    return min(0.0, (top + math.log(math.fsum(math.exp(term - top) for term in terms))) / math.log(10))


def poisson_binomial_tail(hits: int, chances: NDArray[np.float64]) -> float:
    """log10 of the probability of at least `hits` successes in independent trials, each with its own chance."""
    hits, chances = hits - int((chances >= 1).sum()), chances[(chances > 0) & (chances < 1)]
    if hits <= 0 or hits > len(chances):
        return 0.0 if hits <= 0 else -math.inf
    if (chances == chances[0]).all():
        return binomial_tail(hits, len(chances), float(chances[0]))
    tails = np.full(hits + 1, -np.inf)  # the natural logarithm of the probability of at least so many
    tails[0] = 0
    for chance in chances:
        tails[1:] = np.logaddexp(tails[1:] + math.log1p(-chance), tails[:-1] + math.log(chance))
    return min(0.0, float(tails[-1]) / math.log(10))


def signed_sum_tails(weights: NDArray[np.int64], sums: NDArray[np.int64]) -> NDArray[np.float64]:
    """log10 of the exact probability that the weights, under independent fair signs, add up to at least each sum."""
    sizes = np.sort(np.abs(weights[weights != 0]))
    chances, end = np.zeros(sizes.sum() + 1), 1  # of each total of the weights that get a plus
    chances[0] = 1
    for size in sizes:
        chances[size : end + size] += chances[:end].copy()
        end += size
        chances[:end] /= 2
    tails = chances[::-1].cumsum()[::-1]
    return np.log10(tails[(sums + sizes.sum()) // 2].clip(10.0**SMALLEST_LOG10_TAIL, 1))


def reaches(log10_p: float, alpha: float) -> bool:
    """Whether p <= alpha, forgiving only the rounding of the logarithms."""
    return log10_p <= math.log10(alpha) + 1e-12


def is_settled(log10_p: float, alpha: float) -> bool:
    """Whether a test that could ask more should stop. At the default level, such a verdict suits a third party."""
    return reaches(log10_p + _AMPLE, alpha)


def trials_needed(chance: float, alpha: float) -> int:
    """The fewest trials with which a perfect score reaches `alpha`."""
    return math.ceil((math.log10(alpha) + 1e-12) / math.log10(chance))


def bits(log10_p: float) -> float:
    """Evidence in bits. A forger who tries 2^b secrets gains at most b of them."""
    return abs(log10_p) * math.log2(10)


def written(log10_p: float) -> str:
    """A p-value as text, rounded up, also where it is too small for a float."""
    exponent = math.floor(log10_p + 1e-9)
    mantissa = math.ceil(10 ** (log10_p - exponent + 1) - 1e-6) / 10
    if exponent >= -4:
        return f"{mantissa * 10**exponent:.2g}"
    return f"1e{exponent + 1}" if mantissa == 10 else f"{mantissa:g}e{exponent}"


def choice_tail(points: NDArray[np.int64], total: int) -> float:
    """log10 of the probability that one entry of each row, picked uniformly, adds up to at least `total`."""
    chances = np.zeros(1)  # the natural logarithm of the probability of each sum so far
    for row in points:
        grown = np.full(len(chances) + int(row.max()), -np.inf)
        for value, count in zip(*np.unique(row, return_counts=True), strict=True):
            place = slice(value, value + len(chances))
            grown[place] = np.logaddexp(grown[place], chances + math.log(count / len(row)))
        chances = grown
    return min(0.0, float(np.logaddexp.reduce(chances[total:])) / math.log(10))
