"""A simulation with refits, as a whole program: `python simulation.py RESULT.npz HOW TIMED SCALE`.

Ridge on Gaussian features; split conformal, CV+ with ten folds, and the jackknife+ by the leave-one-out
formula; twelve cells of 1,000 trials. HOW is `numpy`, `jaxconf`, `stored` for that with a store, or `floor`
for the same draws and fits with no conformal step. TIMED is `whole`, or `running` to leave out imports,
tracing and compiling. The result has the axes (method, quantity, n, d, noise, trial). Only the programs that
use JAX import it.
"""

import itertools
import sys
import tempfile
import time
from functools import partial

import numpy as np

GRID = {"n": [100, 200], "d": [5, 20, 40], "noise": [0.5, 2.0]}
NUM_TEST, NUM_FOLDS, PERCENT = 100, 10, 10


def settings(scale):
    """The grid and the number of trials. A small scale also has fewer shapes to compile."""
    return GRID if scale > 0.1 else GRID | {"n": [100], "d": [5]}, max(int(1000 * scale), 10)


def data(normal, n, d, noise):
    """Training and test rows from a `(n + NUM_TEST, d + 1)` array of normal draws."""
    x = normal[:, :d]
    y = x.sum(axis=1) / d**0.5 + noise * normal[:, d]
    return x[:n], y[:n], x[n:], y[n:]


def ridge(xp, x, y, new_x):
    return new_x @ xp.linalg.solve(x.T @ x + xp.eye(x.shape[1], dtype=x.dtype), x.T @ y)


def split_fit(xp, x, y, test_x):
    """The second half's residuals and the test predictions, from a fit to the first half."""
    half = len(y) // 2
    pred = ridge(xp, x[:half], y[:half], xp.concatenate([x[half:], test_x]))
    return abs(y[half:] - pred[:-NUM_TEST]), pred[-NUM_TEST:]


def leave_one_out(xp, x, y, test_x):
    """Each row's residual, and the `(n, NUM_TEST)` test predictions, from the fit without that row."""
    solved = xp.linalg.solve(x.T @ x + xp.eye(x.shape[1], dtype=x.dtype), x.T).T
    weights = y @ solved
    residuals = (y - x @ weights) / (1 - (solved * x).sum(axis=1))
    return abs(residuals), (test_x @ weights)[None] - residuals[:, None] * (solved @ test_x.T)


def numpy_trial(x, y, test_x, test_y):
    def conformal(values):
        k = len(values) + 1 - (len(values) + 1) * PERCENT // 100
        return np.partition(values, k - 1, axis=0)[k - 1]

    def plus(residuals, preds):
        return -conformal(residuals[:, None] - preds), conformal(preds + residuals[:, None])

    size, folds = len(y) // NUM_FOLDS, []
    for fold in (slice(start, start + size) for start in range(0, len(y), size)):
        folds.append(ridge(np, np.delete(x, fold, 0), np.delete(y, fold), np.concatenate([x[fold], test_x])))
    folds = np.array(folds)
    residuals, pred = split_fit(np, x, y, test_x)
    q = conformal(residuals)
    intervals = [
        (pred - q, pred + q),
        plus(abs(y - folds[:, :size].ravel()), folds[:, size:].repeat(size, axis=0)),
        plus(*leave_one_out(np, x, y, test_x)),
    ]
    return [[((low <= test_y) & (test_y <= high)).mean(), (high - low).mean()] for low, high in intervals]


def with_numpy(grid, num_trials):
    rng = np.random.default_rng(0)
    results = [
        numpy_trial(*data(rng.standard_normal((n + NUM_TEST, d + 1), "f4"), n, d, noise))
        for n, d, noise in itertools.product(*grid.values())
        for _ in range(num_trials)
    ]
    return np.moveaxis(results, 0, -1).reshape(3, 2, *map(len, grid.values()), num_trials)


def jax_data(key, n, d, noise):
    import jax

    return data(jax.random.normal(key, (n + NUM_TEST, d + 1)), n, d, noise)


def with_jaxconf(grid, num_trials, conformal=True, **options):
    import jax
    import jax.numpy as jnp

    import jaxconf as jc

    def trial(key, *, n, d, noise):
        x, y, test_x, test_y = jax_data(key, n, d, noise)
        held_out, test_preds, folds = jc.cross_fit(partial(ridge, jnp), x, y, test_x, num_folds=NUM_FOLDS)
        fits = {
            "split": split_fit(jnp, x, y, test_x),
            "CV+": (abs(y - held_out), test_preds),
            "jackknife+": leave_one_out(jnp, x, y, test_x),
        }
        if not conformal:
            return {name: {"residual": r.mean(), "pred": pred.mean()} for name, (r, pred) in fits.items()}
        (residuals, pred), alpha = fits["split"], PERCENT / 100
        intervals = {
            "split": jc.regression.absolute_interval(pred, jc.quantile_threshold(residuals, alpha)),
            "CV+": jc.regression.cv_plus(*fits["CV+"], alpha, folds=folds),
            "jackknife+": jc.regression.cv_plus(*fits["jackknife+"], alpha),
        }
        return {name: jc.metrics.evaluate(interval, test_y) for name, interval in intervals.items()}

    result = jc.compare_trials(jax.random.key(0), trial, num_trials=num_trials, grid=grid, **options)
    quantities = ["coverage", "size"] if conformal else ["residual", "pred"]
    return np.array([[values[name] for name in quantities] for values in result.values.values()])


def with_a_store(grid, num_trials):
    with tempfile.TemporaryDirectory() as folder:
        return with_jaxconf(grid, num_trials, store=folder)


def timed(run, num_trials):
    start = time.perf_counter()
    table = run(num_trials)
    return time.perf_counter() - start, table


def running_time(how, run, num_trials):
    """NumPy's is scaled from a fifth of the trials. JAX's is the excess over one trial, once compiled."""
    if how == "numpy":
        seconds, table = timed(run, num_trials // 5)
        return {"seconds": seconds * num_trials / (num_trials // 5), "table": table}
    import jax

    with tempfile.TemporaryDirectory() as cache:  # without it, every call compiles
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        run(1)
        tracing, _ = timed(run, 1)
        seconds, table = timed(run, num_trials)
    return {"seconds": (seconds - tracing) * num_trials / (num_trials - 1), "table": table}


if __name__ == "__main__":
    file, how, what, scale = sys.argv[1:]
    grid, num_trials = settings(float(scale))
    ways = {
        "numpy": with_numpy,
        "jaxconf": with_jaxconf,
        "stored": with_a_store,
        "floor": partial(with_jaxconf, conformal=False),
    }
    run = partial(ways[how], grid)
    np.savez(file, **running_time(how, run, num_trials) if what == "running" else {"table": run(num_trials)})
