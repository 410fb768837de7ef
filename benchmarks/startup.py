"""How soon workers give their first batch under the real ``tango run``, and at what memory."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.measure import Effort
from benchmarks.results import Row, Score

Results = dict[str, list[dict[str, float]]]


def epochs(folder: Path, effort: Effort) -> Iterator[Row]:
    source = data.vectors(folder, 20 * data.BATCH)
    results = _tango_run(folder, "epochs", effort, path=source.path, length=source.length)
    kept = {"ours": results.pop("ours persistent"), "stock persistent": results["stock persistent"]}
    cold = {**results, "ours": results.pop("cold")}
    del cold["cold"], cold["stock persistent"]
    yield _row("A later 20-batch epoch under `tango run`", "ms", results, "epoch", 1e3, 25)
    ours, against = _medians(kept, "epoch", 1e3).values()
    yield Row("That epoch with `persistent_workers`", "ms", ours, against)
    yield _row("First batch, once the server is warm", "ms", results, "first", 1e3, 25)
    yield _row("First batch of the run, server cold", "ms", cold, "first", 1e3, None)
    yield _row("A worker's proportional memory", "MB", results, "memory", 1e-6, 2.5)


def large_array(folder: Path, effort: Effort) -> Iterator[Row]:
    results = _tango_run(folder, "large_array", effort)
    yield _row("First batch, 1 GB array, 4 workers", "ms", results, "first", 1e3, 30)
    added = _medians(results, "added", 1)
    ours = added.pop("ours")
    # The goal is one copy, and a quarter of one for the workers themselves.
    yield Row("Memory that those workers add", "GiB", ours, goal=1.25, peers=list(added.values()))


def _row(work: str, unit: str, results: Results, key: str, scale: float, goal: float | None) -> Row:
    scores = _medians(results, key, scale)
    ours, against = scores.pop("ours"), scores.pop("stock spawn")
    return Row(work, unit, ours, against, goal, list(scores.values()))


def _medians(results: Results, key: str, scale: float) -> dict[str, Score]:
    return {
        name: Score(name, scale * statistics.median(trial[key] for trial in trials))
        for name, trials in results.items()
    }


def _tango_run(folder: Path, step: str, effort: Effort, **arguments: Any) -> Results:
    config, output = folder / f"{step}.jsonnet", folder / f"{step}-results.json"
    arguments.update(type=f"benchmarks::{step}", repeats=effort.repeats, output=str(output))
    config.write_text(json.dumps({"steps": {step: arguments}}))
    search = filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
    tango = Path(sys.executable).with_name("tango")
    done = subprocess.run(
        [tango, "run", config, "-w", "memory://", "-i", "benchmarks.startup_steps"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(search)},
        capture_output=True,
        text=True,
    )
    if done.returncode or not output.exists():
        raise RuntimeError(f"tango run failed:\n{done.stdout}{done.stderr}")
    return json.loads(output.read_text())
