"""Thresholds that adapt along a stream.

Every method, and every alarm in `jaxconf.monitor`, runs in the same three ways:

- `method(..., stream, ...)` replays a whole stream, with `delay=` for labels that come late.
- `method_init(...)` gives a state. Predict with `state.threshold`, and when a label comes,
  `state, info = update(state, score, issued=the threshold that was used)`.
- `state, info = run(state, scores)` makes many updates in one compiled loop.

ACI, quantile tracking, scale-free descent and PID bound the long-run miss rate for every sequence of scores,
and promise nothing about a single step. DtACI and the rolling window have no such bound.

Alpha's axes lead the results; use `vmap` for several streams, step sizes or horizons. A step that `where`
masks changes nothing. After a traced bad value every threshold is NaN, which keeps every label.
"""

from jaxconf._public import publish
from jaxconf.online._aci import ACIInfo, ACIState, aci, aci_init
from jaxconf.online._contract import Info
from jaxconf.online._decaying import DecayingWindowState
from jaxconf.online._dtaci import DtACIState, dtaci, dtaci_init
from jaxconf.online._pid import PIDState, pid, pid_init
from jaxconf.online._rolling import RollingWindowState, rolling_window, rolling_window_init
from jaxconf.online._runner import run, update
from jaxconf.online._scale_free import ScaleFreeState, scale_free, scale_free_init
from jaxconf.online._schedule import Schedule
from jaxconf.online._tracking import (
    QuantileTrackingInfo,
    QuantileTrackingState,
    quantile_tracking,
    quantile_tracking_init,
)

__all__ = [
    "ACIInfo",
    "ACIState",
    "DecayingWindowState",
    "DtACIState",
    "Info",
    "PIDState",
    "QuantileTrackingInfo",
    "QuantileTrackingState",
    "RollingWindowState",
    "ScaleFreeState",
    "Schedule",
    "aci",
    "aci_init",
    "dtaci",
    "dtaci_init",
    "pid",
    "pid_init",
    "quantile_tracking",
    "quantile_tracking_init",
    "rolling_window",
    "rolling_window_init",
    "run",
    "scale_free",
    "scale_free_init",
    "update",
]

publish(__name__)
