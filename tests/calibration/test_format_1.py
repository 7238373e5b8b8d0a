"""What release 495b56a stored opens, and gives what it gave then."""

import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import stored_cases
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_just_wider
from stored_cases import CASES, HIDDEN, STREAM, Case

import jaxconf as jc

FOLDER = Path(stored_cases.__file__).parent / "stored" / "format-1"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
LONG = [name for name in CASES if "-1000" in name and name.split("-")[0] in stored_cases.RANKED]
# Results on long rows do not depend on how the machine code is optimised, which is most of their time.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
predict = quick_jit(lambda calibration, probs, key: calibration.predict(probs, key=key))


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((FOLDER / "all.pickle").read_bytes())


def restore(name, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / name, template)


def template(case):
    """A calibration on no examples, made without compiling."""
    shapes = jax.eval_shape(partial(case.calibrate, rows=0))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


@pytest.fixture(scope="module")
def restored():
    like = {name: template(case) for name, case in CASES.items()}
    return jc.upgrade(restore("calibrations", None), like=like)


def test_a_small_pickle_opens_as_todays():
    probs = np.float32([[0.75, 0.25], [0.5, 0.5], [0.125, 0.875], [0.25, 0.75]])
    score = partial(jc.scores.raps, penalty=np.array(0.5, "f4"), k_reg=1)
    fresh = jc.calibrate(probs, [0, 1, 1, 0], [0.4, 0.7], score=score, rule=jc.rules.ByClass())
    opened = pickle.loads((FOLDER / "small.pickle").read_bytes())
    assert jax.tree.structure(opened) == jax.tree.structure(fresh)
    assert_array_equal(opened.threshold, fresh.threshold)
    assert opened.num_calibration is None
    assert_array_equal(jax.jit(lambda c: c.predict(probs))(opened), fresh.predict(probs))


def test_calibrations_give_the_sets_that_they_gave(pickled, restored):
    for name in [name for name in CASES if name not in LONG]:
        for calibration in (pickled["calibrations"][name], restored[name], CASES[name].calibrate()):
            assert_array_equal(CASES[name].sets(calibration), EXPECTED[name], err_msg=name)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("aps-1000", "aps-1000-tied") else pytest.param(name, marks=pytest.mark.thorough)
        for name in LONG
    ],
)
def test_ranked_calibrations_on_long_rows_keep_every_label(pickled, restored, name):
    case, expected = CASES[name], EXPECTED[name]
    probs = np.concatenate([stored_cases.examples(1000, case.tied, seed)[0] for seed in (10**6, 0)])
    upgraded = restored[name]
    today, calibration = quick_jit(case.calibrate)(), pickled["calibrations"][name]
    assert_array_equal(upgraded.threshold, calibration.threshold, strict=True)
    sets = [np.asarray(predict(x, probs, case.key())) for x in (calibration, upgraded, today)]
    if name.startswith(("saps", "topk")):
        assert_array_equal(sets, [expected] * 3)
        return
    # The mass now rounds differently, which can move the one label that nearly ties with the threshold.
    stored = next(
        x for path, x in restore("calibrations", None)[name].items() if path.startswith("threshold")
    )
    assert_allclose(today.threshold, stored, rtol=2e-6)
    assert all((found != expected).sum(axis=-1).max() <= 1 for found in sets)
    assert (np.array(sets[:2]) >= expected).all()


def test_the_upgrade_allows_for_the_worst_that_float_sums_lost():
    """The first release added 64 chunks of 64 labels. Here each of those additions rounds down."""
    probs = np.float32([0.5, *[0.99 * 2**-25] * 63, *[0.99 * 2**-31] * (63 * 64)])
    within = np.cumsum(probs.reshape(64, 64), axis=1)
    then = (within + np.append(np.float32(0), np.cumsum(within[:-1, -1]))[:, None]).ravel()
    now = np.asarray(quick_jit(jc.scores.aps)(probs))
    like = template(Case(jc.scores.aps, 4096))
    upgraded = jc.upgrade({"threshold of aps": then, "alpha": 0.1}, like=like)
    assert now[-1] - then[-1] > 3e-6
    assert (now <= upgraded.threshold).all()
    assert (upgraded.threshold - then < 5e-6).all()


def test_the_upgrade_allows_the_same_for_a_score_that_might_call_aps():
    stored = {"alpha": 0.1, "threshold of <lambda>": np.float32(0.5)}
    own = jc.upgrade(stored, like=template(Case(lambda probs: jc.scores.aps(probs), 385)))
    stored["threshold of aps"] = stored.pop("threshold of <lambda>")
    assert 0.5 < own.threshold == jc.upgrade(stored, like=template(Case(jc.scores.aps, 385))).threshold


def test_pickles_keep_the_arrays_inside_a_score(pickled):
    for name, case in HIDDEN.items():
        assert_array_equal(case.sets(pickled["calibrations"][name]), EXPECTED[name], err_msg=name)


def test_checkpoints_whose_score_hid_its_arrays_open_through_the_upgrade_step():
    stored = restore("hidden", None)
    for name, case in HIDDEN.items():
        calibration = jc.upgrade(stored[name], like=case.calibrate(rows=0))
        assert_array_equal(case.sets(calibration), EXPECTED[name], err_msg=name)
    with pytest.raises(ValueError, match="like= is made for 'threshold of aps"):
        jc.upgrade(stored["dataclass"], like=template(CASES["aps"]))


def test_online_states_go_on(pickled):
    zeros = jax.tree.map(jax.numpy.zeros_like, stored_cases.states())
    for states in (pickled["states"], restore("states", zeros)):
        for name, state in states.items():
            assert_array_equal(stored_cases.feed(state, STREAM[40:])[1], EXPECTED[f"later-{name}"])


@pytest.mark.thorough
def test_results_open_and_equal_todays(pickled):
    today = stored_cases.results()
    for stored in (pickled["results"], restore("results", jax.tree.map(jax.numpy.zeros_like, today))):
        for name, result in today.items():
            if name in ("interval", "cv-plus"):  # their ends are rounded outward
                assert_just_wider(result, stored[name], atol=4 * np.spacing(np.abs(stored[name]).max()))
            else:
                jax.tree.map(partial(assert_array_equal, strict=True, err_msg=name), stored[name], result)
