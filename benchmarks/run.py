"""Time jaxconf beside tuned NumPy or numba, after checking that they agree. Prints a Markdown table.

Each row runs in a fresh process, so that its compile time and peak memory are its own. A cold row starts one
more for every timing, and includes its imports and compilation.
"""

import argparse
import importlib
import json
import os
import platform
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from case import ROOT, ColdCase, unpacked

FILES = sorted(Path(__file__).parent.glob("rows_*.py"))
CASES = {name: case for file in FILES for name, case in importlib.import_module(file.stem).CASES.items()}


def seconds(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def turn(run):
    """The best time of the calls that fit in a tenth of a second, or of one call."""
    times = []
    while sum(times) < 0.1:
        times.append(seconds(run)[0])
    return min(times)


def best(runs, budget):
    """Each function's best time. They take turns, so that a slow spell of the machine hits them alike."""
    times, start = [], time.perf_counter()
    while len(times) < 2 or time.perf_counter() - start < budget:
        times.append([turn(run) for run in runs])
    return np.min(times, axis=0)


def milliseconds(x):
    return f"{1000 * x:,.0f}" if x >= 0.1 else f"{1000 * x:.3g}"


def peak_bytes(who):
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def line(work, ours, baseline, compiling, last):
    ratio = f"{baseline / ours:.0f}x" if baseline / ours >= 10 else f"{baseline / ours:.2g}x"
    return [work, milliseconds(ours), milliseconds(baseline), ratio, compiling, last]


def measure_cold(case, budget):
    start = time.perf_counter()
    first, result = case.jaxconf()
    peak = f"{peak_bytes(resource.RUSAGE_CHILDREN) / 1e6:,.0f}"
    baselines = {case.work: case.baseline} | case.more_baselines
    theirs, expected = zip(*(run() for run in baselines.values()), strict=True)
    case.check(result, expected[0])
    times = [(first, *theirs)]
    while time.perf_counter() - start < 10 * budget:
        times.append([run()[0] for run in (case.jaxconf, *baselines.values())])
    ours, *theirs = np.min(times, axis=0)
    return [line(work, ours, x, case.compiling, peak) for work, x in zip(baselines, theirs, strict=True)]


def measure(case, budget, peers):
    """The lines of the table for one case."""
    if isinstance(case, ColdCase):
        return measure_cold(case, budget)
    first, result = seconds(case.jaxconf)
    peak = f"{peak_bytes(resource.RUSAGE_SELF) / 1e6:,.0f}"
    case.check(result)
    ours, numpy = best([case.jaxconf, case.numpy], budget) / [1, case.share]
    cells = line(case.work, ours, numpy, f"{max(first - ours, 0):.1f}", peak)
    if peers:
        prepared = {peer: case.peers[peer]() for peer in peers if peer in case.peers}
        timed = {peer: best(work[:1], budget)[0] / work[1] for peer, work in prepared.items() if work}
        cells.append(", ".join(f"{peer} {milliseconds(x)}" for peer, x in timed.items()))
    return [cells]


def measure_alone(case, budget):
    """The title, and jaxconf's time and compile time, with no baseline and no check."""
    if isinstance(case, ColdCase):
        return case.work, case.jaxconf()[0], case.compiling
    first, warm = seconds(case.jaxconf)[0], best([case.jaxconf], budget)[0]
    return case.work, warm, f"{max(first - warm, 0):.1f}"


def in_own_process(name, library, limit):
    """This script's answer for one row, with the jaxconf in the folder `library`."""
    command = [sys.executable, __file__, *sys.argv[1:], "--answer", name]
    environment = os.environ | {"PYTHONPATH": str(library)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            output = process.communicate(timeout=limit)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # with the processes that a cold row has started
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return json.loads(output.splitlines()[-1])


def lines_of(name, against, limit):
    if not against:
        return in_own_process(name, ROOT, limit)
    work, ours, compiling = in_own_process(name, ROOT, limit / 2)
    with unpacked(against) as library:
        _, theirs, their_compiling = in_own_process(name, library, limit / 2)
    return [line(work, ours, theirs, compiling, their_compiling)]


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="input size, relative to the usual one")
    parser.add_argument("--seconds", type=float, default=3, help="how long to repeat a row; 10x if cold")
    parser.add_argument("--limit", type=float, default=600, help="the seconds after which a row is stopped")
    parser.add_argument("--total", type=float, default=np.inf, help="the seconds after which all rows are")
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--peers", nargs="+", default=[], choices=["TorchCP", "MAPIE", "crepes"])
    baseline.add_argument("--against", metavar="REVISION", help="time this git revision as the baseline")
    parser.add_argument("--answer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(CASES):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    return arguments


def main(arguments):
    """Print the table. A row that fails or runs out of time is marked, and makes the exit status 1."""
    versions = f"JAX {jax.__version__}, NumPy {np.__version__}, Python {platform.python_version()}"
    print(f"{versions}, on {jax.devices()[0].device_kind}\n")
    header = ["Work", "jaxconf ms", f"{arguments.against or 'Baseline'} ms", "Ratio", "Compile s"]
    header += ["Its compile s" if arguments.against else "Peak MB"] + ["Peers, ms"] * bool(arguments.peers)
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}", flush=True)
    deadline, status = time.perf_counter() + arguments.total, 0
    for name in arguments.rows or CASES:
        limit = max(min(arguments.limit, deadline - time.perf_counter()), 0)
        try:
            lines = lines_of(name, arguments.against, limit)
        except subprocess.TimeoutExpired as error:
            lines, status = [[name, f"stopped after {error.timeout:.0f} s"]], 1
        except subprocess.CalledProcessError:
            lines, status = [[name, "failed"]], 1
        for cells in lines:
            print(f"| {' | '.join(cells + [''] * (len(header) - len(cells)))} |", flush=True)
    return status


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share a GPU
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    arguments = options()
    if not arguments.answer:
        sys.exit(main(arguments))
    case, budget = CASES[arguments.answer](arguments.scale), arguments.seconds
    answer = measure_alone(case, budget) if arguments.against else measure(case, budget, arguments.peers)
    print(json.dumps(answer))
