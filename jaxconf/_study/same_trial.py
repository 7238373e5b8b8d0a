"""Whether a trial is still the one that filled a store. Only running it again can tell."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxconf._study import grid as grids
from jaxconf._study.grid import Value
from jaxconf._study.trials import FAILED, SUCCEEDED, CellResults, Reported

_ROUNDING = 1e-4  # by which another machine or version may differ, as a share of the number
_ROUNDING_NEAR_ZERO = 1e-5  # the same for a number that cancels, as a share of its size in other trials
_REPEATING = 1e-6  # by which threads that sum in another order may differ
_MOST_RUNS = 3  # two to compare with each other, and one that may meet a passing error


class Finished(NamedTuple):
    """Some trials of one cell, as they end."""

    cell: int
    results: CellResults
    seconds: float = 0.0  # that they took


Run = Callable[[Sequence[Sequence[range]]], Iterable[Finished]]  # takes the numbers to run in each cell


class StoredTrial:
    """The first success among some stored trials of a cell. The others show how large its numbers are."""

    def __init__(self, trials: CellResults, labels: dict[str, Value], folder: Path) -> None:
        succeeded = trials.status == SUCCEEDED
        self._results = CellResults.blank(trials.numbers[succeeded][:1])
        self._results.add(trials)
        self.number = int(self._results.numbers[0])
        self._place = f"trial {self.number}{grids.describe(labels)}"
        self._folder = folder
        self._slack: dict[Reported, np.ndarray] = {}
        for name, x in trials.report.items():
            sizes = np.where(np.isfinite(x), np.abs(x), 0)
            self._slack[name] = _ROUNDING_NEAR_ZERO * np.median(sizes[succeeded], axis=0)

    def differences(self, run: CellResults) -> list[Reported]:
        return _differences(self._results, run, _ROUNDING, self._slack)

    def check_against(self, earlier: CellResults, latest: CellResults) -> None:
        """Refuse two new runs, unless what differs from the stored one also differs between them.

        Such a quantity, as seconds are, says nothing about the trial. So some other quantity must repeat.
        """
        changed = self.differences(latest)
        unsteady = _differences(earlier, latest, _REPEATING, slack={})
        for name in changed:
            is_in_both = name in self._results.report and name in latest.report
            if name not in unsteady or not is_in_both:
                raise self.refusal(self._what_changed(name, latest))

        reported = {name for name, x in self._results.report.items() if not np.isnan(x).all()}
        if reported <= set(unsteady):
            raise ValueError(
                f"No quantity repeats when {self._place} runs again, so the store {self._folder} cannot tell "
                "whether the trial has changed. Draw everything from the key, as with "
                "np.random.default_rng(jax.random.key_data(key).tolist()), and use another folder."
            )

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The store {self._folder} holds the results of another trial. In {self._place}, {reason}"
        )

    def _what_changed(self, name: Reported, now: CellResults) -> str:
        stored = self._results
        methods_before = list(dict.fromkeys(own.method for own in stored.report))
        methods_now = list(dict.fromkeys(own.method for own in now.report))
        if set(methods_before) != set(methods_now):
            return (
                f"the methods were {methods_before} and are now {methods_now}. Use another folder. To add a "
                "method, run it alone in one, and merge the two results."
            )
        quantity = f"{name.quantity!r} of {name.method!r}"
        if name not in stored.report:
            return f"{quantity} was not reported and now is. Use another folder."
        if name not in now.report:
            return f"{quantity} was reported and now is not. Use another folder."
        # A rounded time that comes out alike twice looks exactly like a changed result.
        return (
            f"{quantity} was {stored.report[name][0]} and is now {now.report[name][0]}. Use another folder. "
            "Or, if it is a measurement such as a time, return it unrounded and call again: what differs "
            "from run to run is not compared."
        )


def check_same_trial(stored: Mapping[int, StoredTrial], num_cells: int, run: Run) -> None:
    """Refuse the store unless these trials, each under its cell's index, give their results again."""
    in_doubt = dict(stored)
    earlier: dict[int, CellResults] = {}
    errors: dict[int, str] = {}
    for _ in range(_MOST_RUNS):
        wanted: list[list[range]] = [[] for _ in range(num_cells)]
        for cell, trial in in_doubt.items():
            wanted[cell].append(range(trial.number, trial.number + 1))

        for cell, latest, _ in list(run(wanted)):
            trial = in_doubt[cell]
            if latest.status[0] == FAILED:
                errors[cell] = latest.errors[trial.number]
            elif not trial.differences(latest):
                del in_doubt[cell]
            elif cell in earlier:
                trial.check_against(earlier[cell], latest)
                del in_doubt[cell]
            else:
                earlier[cell] = latest
        if not in_doubt:
            return

    for cell, trial in in_doubt.items():
        raise trial.refusal(
            f"which had succeeded, there is now the error {errors[cell]!r}. Mend it, or use another folder."
        )


def _differences(
    a: CellResults, b: CellResults, share: float, slack: Mapping[Reported, np.ndarray]
) -> list[Reported]:
    """The quantities in which two runs of one trial differ. One that is left out counts as NaN."""
    differing = []
    for name in dict.fromkeys([*a.report, *b.report]):
        if name in a.report and name in b.report:
            x = a.report[name]
            y = b.report[name]
            same = x.shape == y.shape and np.allclose(x, y, share, slack.get(name, 0), equal_nan=True)
        else:
            same = np.isnan((a.report | b.report)[name]).all()
        if not same:
            differing.append(name)
    return differing
