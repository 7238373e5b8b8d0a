"""Control of a loss other than miscoverage.

`losses[i, j]` is the loss of calibration example i under setting j. For `crc` and `rcps` the settings are
increasing `lambdas`, and a larger lambda is more cautious: its loss is never larger. With `where=`, examples
may lie on several axes: `losses` is then `where.shape + (L,)`.
"""

from jaxconf._public import publish
from jaxconf.risk._claims import claim_scores, keep_claims
from jaxconf.risk._false_negatives import false_negative_rate
from jaxconf.risk._learn_then_test import hoeffding_bentkus, ltt
from jaxconf.risk._monotone import RiskControl, crc, rcps
from jaxconf.risk._selective import selective

__all__ = [
    "RiskControl",
    "claim_scores",
    "crc",
    "false_negative_rate",
    "hoeffding_bentkus",
    "keep_claims",
    "ltt",
    "rcps",
    "selective",
]

publish(__name__)
