"""What `tests/stored/format-1` holds, in today's calls.

Release 495b56a wrote it by running this file as it stood at df39cf6: `python tests/stored_cases.py FOLDER`.
"""

import dataclasses
import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxconf as jc
from jaxconf import metrics, online, regression, risk, scores

ALPHAS = [0.1, 0.4]


def whole_numbers(*shape, seed=0):
    """Scrambled numbers below 4,096 that, unlike a generator's, cannot change with NumPy's version."""
    x = np.arange(seed, seed + np.prod(shape), dtype=np.uint64).reshape(shape) * np.uint64(0x9E3779B97F4A7C15)
    return ((x ^ x >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(52)).astype(float)


def examples(num_labels, tied, seed):
    weights = whole_numbers(60, num_labels, seed=seed)
    weights = weights // 1400 + 1 if tied else (weights + 1) ** 4
    probs = weights / weights.sum(axis=1, keepdims=True)
    labels = (probs.cumsum(axis=1) < whole_numbers(60, 1, seed=seed + 7) / 4096).sum(axis=1)
    return probs.astype("f4"), labels


def tempered(temperature, probs):
    return 1 - probs / jnp.asarray(temperature).max()


def tempered_by(probs, *, temperature):
    return tempered(temperature, probs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Tempered:
    temperature: jax.Array

    def __call__(self, probs):
        return tempered(self.temperature, probs)


@dataclasses.dataclass
class Case:
    score: object
    num_labels: int = 5
    tied: bool = False
    randomized: bool = False
    class_conditional: bool = False

    def calibrate(self, rows=60):
        probs, labels = examples(self.num_labels, self.tied, 0)
        rule = jc.rules.ByClass() if self.class_conditional else None
        options = {"score": self.score, "key": self.key(), "rule": rule}
        return jc.calibrate(probs[:rows], labels[:rows], ALPHAS, **options)

    def key(self):
        return jax.random.key(3) if self.randomized else None

    def sets(self, calibration):
        """For new rows, and for the calibration rows, whose scores tie with the thresholds."""
        probs = np.concatenate([examples(self.num_labels, self.tied, seed)[0] for seed in (10**6, 0)])
        return np.asarray(calibration.predict(probs, key=self.key()))


RANKED = {
    "aps": scores.aps,
    "raps": partial(scores.raps, penalty=np.array(0.25, "f4"), k_reg=2),
    "saps": partial(scores.saps, weight=0.125),
    "topk": scores.topk,
}
EVERY = RANKED | {"lac": scores.lac, "nll": scores.nll, "margin": scores.margin}
CASES = {
    **{name: Case(score) for name, score in EVERY.items()},
    **{f"{name}-classes": Case(score, tied=True, class_conditional=True) for name, score in EVERY.items()},
    **{f"{name}-random": Case(score, randomized=True) for name, score in RANKED.items()},
    **{f"{name}-1000": Case(score, 1000) for name, score in EVERY.items()},
    **{f"{name}-1000-tied": Case(score, 1000, tied=True) for name, score in RANKED.items()},
    **{f"{name}-1000-random": Case(score, 1000, randomized=True) for name, score in RANKED.items()},
    "aps-384": Case(scores.aps, 384, randomized=True),
    "list": Case(partial(tempered_by, temperature=[np.array(2, "f4"), 0.5])),
    "tuple": Case(partial(tempered_by, temperature=(2, 0.5))),
}
# Format 1 checkpoints leave these scores' arrays out.
HIDDEN = {
    "dataclass": Case(Tempered(np.array(2, "f4"))),
    "positional": Case(jax.tree_util.Partial(tempered, np.array(2, "f4"))),
    "arrays-in-a-tuple": Case(partial(tempered_by, temperature=(np.array(2, "f4"), np.array(1, "f4")))),
}
STREAM = (whole_numbers(60) // 256).astype("f4")


def feed(state, stream):
    thresholds = []
    for score in stream:
        state, info = online.update(state, score)
        thresholds.append(info.threshold)
    return state, np.stack(thresholds)


def states():
    start = {
        "aci": online.aci_init(STREAM[:20], ALPHAS, step_size=0.05),
        "tracking": online.quantile_tracking_init(ALPHAS, step_size=0.5, initial=3.0),
    }
    return {name: feed(state, STREAM[20:40])[0] for name, state in start.items()}


def results():
    """One of each result class, and the float32 results and keyed draws that later releases must repeat."""
    (probs, labels), key = examples(5, False, 0), jax.random.key(5)
    pred, y, scale = (whole_numbers(3, 60) / 10 + 0.1).astype("f4")
    sizes, lambdas = {"num_calibration": 25, "num_splits": 9}, np.linspace(0, 1, 11, dtype="f4")
    study = partial(jc.coverage_study, key, 1 - probs, labels, ALPHAS, per_class=True, **sizes)
    return {
        "study": study(),
        "study-classes": study(class_conditional=True),
        "groups": metrics.class_coverage(probs > 0.2, labels),
        "risk": risk.crc(risk.false_negative_rate(probs, probs > 0.1, lambdas), lambdas, ALPHAS),
        "aci": online.aci(STREAM[:20], STREAM[20:], ALPHAS, step_size=0.05),
        "tracking": online.quantile_tracking(STREAM, ALPHAS, step_size=0.5),
        "interval": regression.absolute_interval(pred, np.float32(0.3), scale=scale),
        "cv-plus": regression.cv_plus(scale, probs.T, ALPHAS, folds=labels),
        "residuals": regression.absolute_score(pred, y, scale=scale),
        "tails": regression.asymmetric_scores(pred, pred + scale, y),
        "splits": jc.random_splits(key, 60, **sizes),
        "pvalues": jc.randomized_pvalues(key, probs[:, 0], probs),
        "trials": jc.simulate(key, jax.random.bits, num_trials=5),
        "aps": scores.aps(examples(384, False, 0)[0][:4], key=key),
    }


def store(folder):
    cases = CASES | HIDDEN
    calibrations = {name: case.calibrate() for name, case in cases.items()}
    stored = {"calibrations": calibrations, "states": states(), "results": results()}
    (folder / "all.pickle").write_bytes(pickle.dumps(stored))
    stored["hidden"] = {name: calibrations.pop(name) for name in HIDDEN}
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in stored.items():
            checkpointer.save(folder / name, tree)
    for marker in folder.glob("*/commit_success.txt"):
        marker.write_text("")  # it names the folder that it was written to
    sets = {name: case.sets((calibrations | stored["hidden"])[name]) for name, case in cases.items()}
    later = {f"later-{name}": feed(state, STREAM[40:])[1] for name, state in stored["states"].items()}
    np.savez_compressed(folder / "expected.npz", **sets, **later)


if __name__ == "__main__":
    import stored_cases  # so that pickles name this module, not __main__

    stored_cases.store(Path(sys.argv[1]).absolute())
