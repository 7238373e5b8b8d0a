"""Parallel loops as a user of numba would write them by hand. They check no input."""

import numba
import numpy as np


@numba.njit(inline="always")
def count_below(table, value):
    """A binary search without branches."""
    position = np.uint64(0)
    size = np.uint64(len(table))
    while size > 1:
        half = size >> np.uint64(1)
        position += half * np.uint64(table[position + half] < value)
        size -= half
    return np.int64(position) + (table[position] < value)


@numba.njit(inline="always")
def count_each_below(table, values):
    """`count_below` of every value, with the two loops swapped so that the searches overlap."""
    positions = np.zeros(len(values), np.uint32)
    size = len(table)
    while size > 1:
        half = np.uint32(size >> 1)
        for i in range(len(values)):
            positions[i] += half * np.uint32(table[positions[i] + half] < values[i])
        size -= half
    for i in range(len(values)):
        positions[i] += table[positions[i]] < values[i]
    return positions


@numba.njit(parallel=True)
def _sorted_experiments(cal, test, u, k, overlapped):
    num_experiments, m = cal.shape
    _, n, num_labels = test.shape
    means = np.empty((2, num_experiments))
    for e in numba.prange(num_experiments):
        table = cal[e]
        q = table[k - 1] if k <= m else np.inf
        found = count_each_below(table, test[e].ravel()) if overlapped else np.empty(0, np.uint32)
        in_sets = 0
        mass = 0.0
        for i in range(n):
            for j in range(num_labels):
                score = test[e, i, j]
                below = np.int64(found[i * num_labels + j]) if overlapped else count_below(table, score)
                through = below
                while through < m and table[through] == score:
                    through += 1
                in_sets += score <= q
                mass += m - through + u[e, i] * (1 + through - below)
        means[0, e] = in_sets / (n * num_labels)
        means[1, e] = mass / (n * num_labels * (m + 1))
    return means


def experiments(cal, test, u, k, overlapped):
    """Each experiment's share of labels in the sets at rank k, and its mean p-value for the draws `u`."""
    tables = np.sort(cal)  # NumPy's sort is much faster than numba's
    return _sorted_experiments(tables, test, u, k, overlapped)


@numba.njit(parallel=True)
def _sorted_aci(scores, windows, alpha, step_size):
    num_streams, m = windows.shape
    thresholds = np.empty((num_streams, scores.shape[1] - m), scores.dtype)
    for s in numba.prange(num_streams):
        window = windows[s]
        level = alpha
        for t in range(thresholds.shape[1]):
            k = m + 1 - int(np.floor((m + 1) * level))
            if k > m:
                q = np.inf
            elif k < 1:
                q = -np.inf
            else:
                q = window[k - 1]
            thresholds[s, t] = q
            new = scores[s, m + t]
            level += step_size * (alpha - (new > q))

            # The oldest score leaves a gap, which moves to where the new one belongs.
            gap = count_below(window, scores[s, t])
            place = count_below(window, new)
            if place > gap:
                place -= 1
                moving = window[gap : place + 1]
                for i in range(len(moving) - 1):
                    moving[i] = moving[i + 1]
            else:
                moving = window[place : gap + 1]
                for i in range(len(moving) - 1, 0, -1):
                    moving[np.uint64(i)] = moving[np.uint64(i - 1)]
            window[place] = new
    return thresholds


def aci(scores, m, alpha, step_size):
    """The thresholds of ACI on each row, whose first m scores fill a window that is kept sorted."""
    return _sorted_aci(scores, np.sort(scores[:, :m]), alpha, step_size)
