"""Rules: how calibration scores become thresholds. Pass one to `calibrate` or `Method` as `rule=`.

Without one, every example and label gets the same `quantile_threshold`. What a rule looks at, such as group
numbers or weights, is passed as `features=` to calibrate and to predict. `ByClass`, `Clustered`, `LabelShift`
and `MissRate` are for classifiers. The others go with any score.
"""

from jaxconf._public import publish
from jaxconf.rules._basic import PAC, ByClass, ByGroup, Plain, Weighted
from jaxconf.rules._conditional import Clustered, Conditional, Localized
from jaxconf.rules._label_shift import LabelShift
from jaxconf.rules._miss_rate import MissRate
from jaxconf.rules._protocol import Examples, Rule
from jaxconf.rules._rectified import Rectified

__all__ = [
    "PAC",
    "ByClass",
    "ByGroup",
    "Clustered",
    "Conditional",
    "Examples",
    "LabelShift",
    "Localized",
    "MissRate",
    "Plain",
    "Rectified",
    "Rule",
    "Weighted",
]

publish(__name__)
