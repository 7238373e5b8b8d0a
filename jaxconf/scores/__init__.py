"""Nonconformity scores for classification: `(..., K)` outputs in, `(..., K)` scores out, larger is worse.

Any score that was fixed without the calibration and test examples keeps the coverage guarantee; the
choice decides only what the sets look like. Labels are ranked by falling probability, ties by index.
`r(y)` is the rank from 1 and `M(y)` the probability mass ranked before `y`. With a key, `U` is one
uniform in (0, 1] per row; without one it is 1. Calibrate and predict both with keys (different ones) or
both without. 16-bit input is lifted to float32. A traced row that is not valid scores NaN throughout.
A 1-D array is one row: the labels of one example.

Above 384 labels, `calibrate`, `Calibrator`, `predict` and `predict_labels` give the same results without
holding the scores of all labels. They sort no row either, unless each label has its own threshold. For that,
pass the function itself or a `functools.partial` with keywords, not a wrapper. Mass is then summed on a fixed
grid, to within two `eps` in any order, and a negative probability adds none.
"""

from jaxconf._public import publish
from jaxconf.scores._labels import at_labels
from jaxconf.scores._ordinal import ordinal
from jaxconf.scores._plain import lac, margin, nll, sigmoid_nll
from jaxconf.scores._ranked import aps, raps, saps, topk

__all__ = ["aps", "at_labels", "lac", "margin", "nll", "ordinal", "raps", "saps", "sigmoid_nll", "topk"]

publish(__name__)
