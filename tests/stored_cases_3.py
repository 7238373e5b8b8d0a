"""What `tests/stored/format-3` holds, written with the calls of release df39cf6 only.

To store them, install that release and run `python tests/stored_cases_3.py FOLDER`.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import stored_cases_2
from stored_cases import ALPHAS, STREAM, whole_numbers
from stored_cases_2 import GROUPS, KEEP, LABELS, P_VALUES, PRED, PROBS, SCALE, Case, Y

import jaxconf as jc
from jaxconf import metrics, monitor, online, rules, scores
from jaxconf.regression import CQR, Density, Joint, Mahalanobis, PerOutput, Residual, Samples

PAIRS, PAIR_TARGETS = np.c_[PRED, SCALE], np.c_[Y, PRED]
COVARIANCES = SCALE[:, None, None] * np.array([[1.0, 0.25], [0.25, 2.0]])
DRAWS = whole_numbers(60, 4, seed=13) / 1000
TOKENS = np.stack([PROBS, PROBS[::-1], np.roll(PROBS, 1, axis=1)], axis=1)
TOKEN_LABELS = np.c_[LABELS, LABELS[::-1], (LABELS + 1) % 5]
SEVERAL = (PROBS > 0.3) | (np.arange(5) == LABELS[:, None])
CONFIDENT = PROBS**12 / (PROBS**12).sum(axis=1, keepdims=True)  # `1 - p` rounds to 1 for many labels
COLUMNS = list("edcba")


class RegionCase(Case):
    """A region is compared by all its arrays."""

    def predict(self, calibration):
        region = calibration.predict(self.outputs, features=self.features)
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(region)])


class FrameCase(Case):
    """Outputs whose columns have names, which a pickle keeps."""

    def rows(self, rows):
        return super().rows(rows) | {"outputs": pd.DataFrame(self.outputs[rows], columns=COLUMNS)}


CASES = stored_cases_2.CASES | {
    "margin": Case(PROBS, LABELS, scores.margin),
    "topk": Case(PROBS, LABELS, scores.topk, randomized=True),
    "nll": Case(np.log(PROBS), LABELS, scores.nll, rules.ByClass()),
    "bfloat16": Case(np.log(PROBS).astype(jax.numpy.bfloat16), LABELS, scores.nll),
    "confident": Case(CONFIDENT, LABELS),
    "lac-classes": Case(PROBS, LABELS, rule=rules.ByClass()),
    "lac-groups": Case(PROBS, LABELS, rule=rules.ByGroup(3), features=GROUPS),
    "lac-pac": Case(PROBS, LABELS, rule=rules.PAC(0.3)),
    "lac-weighted": Case(PROBS, LABELS, rule=rules.Weighted(), features=SCALE),
    "lac-clustered": Case(PROBS, LABELS, rule=rules.Clustered(2, clustering_share=0.4), randomized=True),
    "lac-localized": Case(PROBS, LABELS, rule=rules.Localized(2.0), features=PAIRS, randomized=True),
    "label-shift": Case(PROBS, LABELS, rule=rules.LabelShift(np.float32([0.5, 1, 2, 1, 0.25]))),
    "frame": FrameCase(PROBS, LABELS),
    "several": Case(PROBS, SEVERAL),
    "tokens": Case(TOKENS, TOKEN_LABELS, rule=rules.MissRate()),
    "masks": Case(PROBS, SEVERAL, rule=rules.MissRate(delta=0.3)),
    "cqr-tails": Case((PRED - SCALE, PRED + 1), Y, CQR(two_tailed=True)),
    "joint-cqr": RegionCase((PAIRS - 1, PAIRS + 1), PAIR_TARGETS, Joint(base=CQR())),
    "per-output": RegionCase(PAIRS, PAIR_TARGETS, PerOutput(Residual())),
    "per-output-tails": RegionCase(
        PAIRS, PAIR_TARGETS, PerOutput(Residual(two_tailed=True)), rules.ByGroup(3), GROUPS
    ),
    "ellipsoid": RegionCase((PAIRS, COVARIANCES), PAIR_TARGETS, Mahalanobis()),
    "samples": RegionCase(DRAWS, Y, Samples()),
    "density": RegionCase(PROBS, Y, Density(np.arange(6, dtype="f4"))),
}
BATCHED = (
    *stored_cases_2.BATCHED,
    *("confident", "lac-classes", "lac-weighted", "label-shift", "frame", "tokens", "per-output", "density"),
)

STREAMS = stored_cases_2.STREAMS | {
    "tracking": (lambda: online.quantile_tracking_init(ALPHAS, step_size=0.5), STREAM),
    "scale-free": (lambda: online.scale_free_init(ALPHAS, scale=8.0), STREAM),
    "decaying": (lambda: online.rolling_window_init(STREAM[:20], ALPHAS, window=25, decay=0.95), STREAM),
    "cusum": (lambda: monitor.cusum_init(run_length=100), P_VALUES),
}


def states():
    return {name: online.run(start(), stream[20:40])[0] for name, (start, stream) in STREAMS.items()}


def go_on(name, state):
    return np.array(jax.tree.leaves(online.run(state, STREAMS[name][1][40:])[1]), float)


def trial(key, *, m, law, alpha):
    draws = getattr(jax.random, law)(key, (m + 20,))
    q = jc.quantile_threshold(abs(draws[:m]), alpha)
    interval = jc.regression.absolute_interval(np.zeros(20, "f4"), q)
    return {
        "split": metrics.evaluate(interval, draws[m:], groups=np.arange(20) % 2),
        "rank": {"threshold": q},
    }


def results():
    """One of each result class that format 2 did not have, or that has gained a field since."""
    key, sizes = jax.random.key(5), {"num_calibration": [19, 40], "num_splits": 7}
    grid = {"m": [9, 19], "law": ["normal"], "alpha": ALPHAS}
    methods = {"lac": jc.Method(PROBS), "aps": jc.Method(PROBS, score=scores.aps, randomized=True)}
    named = {"young": PRED < 2, "kept": KEEP}
    region = {name: CASES[name].calibrate().predict(CASES[name].outputs) for name in ("ellipsoid", "samples")}
    compare = partial(jc.compare, key, **sizes)
    return region | {
        "trials": jc.compare_trials(key, trial, num_trials=6, grid=grid, start=3),
        "named": compare(methods, LABELS, ALPHAS, groups=named, test_weights=SCALE),
        "several": compare({"rate": jc.Method(PROBS, rule=rules.MissRate())}, SEVERAL, ALPHAS),
        "study": jc.coverage_study(key, 1 - PROBS, LABELS, ALPHAS, num_calibration=25, num_splits=7),
        "top": CASES["lac"].calibrate().predict_labels(PROBS, max_size=2),
        "interval": CASES["residual"].calibrate().predict(PRED),
    }


def store(folder):
    stored = {
        "calibrations": {name: case.calibrate() for name, case in CASES.items()},
        "calibrators": {name: start(name) for name in BATCHED},
        "states": states(),
        "results": results(),
    }
    (folder / "all.pickle").write_bytes(pickle.dumps(stored))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in stored.items():
            checkpointer.save(folder / name, tree)
    for marker in folder.glob("*/commit_success.txt"):
        marker.write_text("")  # it names the folder that it was written to
    np.savez_compressed(
        folder / "expected.npz",
        **{name: CASES[name].predict(x) for name, x in stored["calibrations"].items()},
        **{f"batched-{name}": CASES[name].finish(x) for name, x in stored["calibrators"].items()},
        **{f"later-{name}": go_on(name, state) for name, state in stored["states"].items()},
    )


def start(name, rows=30):
    """A half-full `Calibrator`. Each text has three tokens, and each takes room."""
    case = CASES[name]
    calibrator = jc.Calibrator(200 if name == "tokens" else 64, **case.options())
    return calibrator.update(**case.rows(slice(rows)))


if __name__ == "__main__":
    import stored_cases_3  # so that pickles name this module, not __main__

    stored_cases_3.store(Path(sys.argv[1]).absolute())
