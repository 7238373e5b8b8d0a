"""Alarms that say when a calibration has gone stale, and stay valid however often one looks.

`coverage_update` watches whether a deployed threshold still covers, and `risk_init` whether a mean loss stays
below its level. The martingales watch for any change in the scores: `online_pvalues` ranks each among those
before it, and `simple_jumper` or `power_mixture` bets against those ranks being uniform. `cusum` reacts
sooner after a long calm, and pays with rare false alarms.

Dependent scores raise false alarms, as the errors of overlapping forecasts do. For a horizon of h steps, feed
every h-th score, and try the alarm on a calm stretch first.

Their states go through `online.update` and `online.run`, like those of the online methods. A step that
`where` masks changes nothing. A traced bad value sets the alarm off, with a NaN for `log_martingale`.
"""

from jaxconf._public import publish
from jaxconf.monitor._coverage import CoverageState, coverage_init, coverage_update
from jaxconf.monitor._cusum import CusumState, cusum, cusum_init
from jaxconf.monitor._martingales import (
    MartingaleState,
    power_mixture,
    power_mixture_init,
    simple_jumper,
    simple_jumper_init,
)
from jaxconf.monitor._pvalues import OnlinePValueState, online_pvalues, online_pvalues_init
from jaxconf.monitor._risk import RiskState, risk_init

__all__ = [
    "CoverageState",
    "CusumState",
    "MartingaleState",
    "OnlinePValueState",
    "RiskState",
    "coverage_init",
    "coverage_update",
    "cusum",
    "cusum_init",
    "online_pvalues",
    "online_pvalues_init",
    "power_mixture",
    "power_mixture_init",
    "risk_init",
    "simple_jumper",
    "simple_jumper_init",
]

publish(__name__)
