"""Small data sets with many ties, for Hypothesis. All have N rows and a mask, so that little compiles."""

from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

N, K = 10, 3

ALPHAS = st.sampled_from([0.5, 0.3, 0.25, 0.2, 0.1, 0.7, 0.9])
# Float32 rounds 0.7 down and 0.1 up, and takes 1e-50 for zero.
DECIMALS = st.sampled_from([0.7, 0.1, 0.0, 0.3, 1.1, -0.7, 2.0, 1e-50])


def seeded(examples):
    """The same examples in every run, with nothing stored and no limit on a call, which may compile."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )


def column(elements, *shape, dtype=float):
    return arrays(dtype, (N, *shape), elements=elements)


@st.composite
def masks(draw, most_hidden=N):
    mask = np.ones(N, bool)
    mask[draw(st.permutations(range(N)))[: draw(st.integers(0, most_hidden))]] = False
    return mask


@dataclass
class Data:
    """What a user would pass: float64 and int64 NumPy arrays."""

    alpha: float
    where: np.ndarray
    probs: np.ndarray  # (N, K)
    labels: np.ndarray
    pred: np.ndarray
    y: np.ndarray
    scale: np.ndarray
    groups: np.ndarray  # 0 or 1
    weights: np.ndarray  # small whole numbers


@st.composite
def data_sets(draw, offsets=(0,)):
    votes = draw(column(st.integers(0, 3), K, dtype=int)) + 0.001
    offset = draw(st.sampled_from(offsets))
    return Data(
        alpha=draw(ALPHAS),
        where=draw(masks(most_hidden=N - 1)),
        probs=votes / votes.sum(axis=1, keepdims=True),
        labels=draw(column(st.integers(0, K - 1), dtype=int)),
        pred=offset + draw(column(DECIMALS)),
        y=offset + draw(column(DECIMALS)),
        scale=draw(column(st.sampled_from([0.7, 0.3, 1.0, 3.0]))),
        groups=draw(column(st.integers(0, 1), dtype=int)),
        weights=draw(column(st.integers(1, 4), dtype=int)),
    )
