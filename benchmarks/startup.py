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
    times = _medians(results, "epoch", 1e3)
    spawn = times["stock spawn"]
    work = "A later 20-batch epoch under `tango run`"
    yield Row(work, "ms", times["ours"], spawn, 25, [times["stock fork"]])
    yield Row(
        "That epoch for a plain `DataLoader` in a stock step", "ms", times["plain"], spawn, 25
    )
    yield Row("That epoch with clean workers", "ms", times["ours clean"], spawn, 10)
    persistent = times["ours persistent"], times["stock persistent"]
    yield Row("That epoch with `persistent_workers`", "ms", *persistent)


def large_array(folder: Path, effort: Effort) -> Iterator[Row]:
    results = _tango_run(folder, "large_array", effort)
    first, added = _medians(results, "first", 1e3), _medians(results, "added", 1024)
    work = "A loader's first batch, with a 1 GB array and 4 workers"
    yield Row(work, "ms", first["ours"], first["stock fork"], 1 / 1.5)
    yield Row("Memory that those workers add", "MiB", added["ours"], added["stock fork"], 0.9)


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
