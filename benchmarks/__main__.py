"""``python -m benchmarks``"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks import (
    batches,
    cold_storage,
    jobs,
    layouts,
    like_fork,
    loading,
    overheads,
    reading,
    report,
    scaling,
    shards,
    startup,
    steps,
    unchanged,
    unchanged_at_scale,
)
from benchmarks.measure import Effort

QUESTIONS = {
    "How much faster is an unchanged h5py dataset?": {
        "own-rows": unchanged.rows,
        "own-reopened": unchanged.rows_reopened,
        "own-windows": unchanged.windows,
        "own-groups": unchanged.groups,
        "own-patches": unchanged.patches,
        "less-usual": shards.less_usual,
        "unchanged": reading.unchanged,
    },
    "What does it gain where the gain is least?": {
        "own-text": unchanged.left_to_h5py,
        "own-small-images": unchanged.small_images,
        "own-lzf": unchanged.lzf,
        "own-larger-than-cache": unchanged.larger_than_cache,
        "own-many-files": unchanged_at_scale.files,
        "own-many-groups": unchanged_at_scale.groups,
    },
    "How fast is a first pass on a simulated mount or server?": {
        "mount": cold_storage.on_a_mount,
        "http": cold_storage.over_http,
    },
    "How much faster is a layout in a config than a class written for it?": {
        "windows": layouts.windows,
        "ragged": layouts.ragged,
        "crops": layouts.crops,
        "cells": jobs.cells,
        "forecast": jobs.forecast,
        "chosen-rows": jobs.chosen_rows,
    },
    "How fast does `HDF5Dataset` read rows?": {
        "vectors": reading.vectors,
        "images": reading.images,
        "gzip-rows": reading.gzip_rows,
        "gzip-bands": reading.gzip_bands,
        "gzip-tiles": reading.gzip_tiles,
        "larger-than-cache": reading.larger_than_cache,
        "transform": reading.transform,
    },
    "What does ten times the data cost?": {
        "ten-times": scaling.ten_times,
        "many-groups": layouts.many_groups,
        "many-files": layouts.many_files,
        "index-memory": layouts.index_memory,
        "splitting": jobs.splitting,
        "inspect": jobs.inspecting,
    },
    "How quickly do workers start?": {
        "slow-imports": like_fork.slow_imports,
        "million-records": like_fork.million_records,
        "hung-fork": like_fork.hung_fork,
        "startup": startup.epochs,
        "large-array": startup.large_array,
    },
    "What does the loader itself cost?": {
        "transfer": overheads.transfer,
        "small-batches": batches.small_batches,
        "collate": loading.collating,
        "seed": overheads.seeding,
        "check": overheads.checking,
        "check-records": batches.checking_records,
    },
    "What do the steps cost?": {
        "resume-loader": loading.resuming,
        "resume-run": steps.resuming_a_run,
        "train": steps.training,
        "predict": steps.predicting,
        "map": steps.mapping,
    },
}
BENCHMARKS = {name: run for group in QUESTIONS.values() for name, run in group.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Measure the loader beside its peers, as Markdown."
    )
    names = f"run only these, from: {', '.join(BENCHMARKS)}"
    parser.add_argument(
        "--only", nargs="+", action="extend", choices=BENCHMARKS, metavar="NAME", help=names
    )
    parser.add_argument("--repeats", type=int, default=5, help="trials of each contender (5)")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a trial (0.4)")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="rewrite the scorecard and the figures of the docs",
    )
    options = parser.parse_args()
    if options.repeats < 1 or options.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    if options.write_docs and options.only:
        parser.error("--write-docs replaces every table, so it cannot go with --only")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for fork and /proc")

    warnings.filterwarnings("ignore", "This DataLoader will create")
    effort, answers = Effort(options.repeats, options.seconds), {}
    print(report.machine(), flush=True)
    with tempfile.TemporaryDirectory(prefix="tango_safeloader-benchmarks-") as folder:
        for question, group in QUESTIONS.items():
            chosen = [run for name, run in group.items() if name in (options.only or BENCHMARKS)]
            if chosen:
                answers[question] = [row for run in chosen for row in run(Path(folder), effort)]
                print(f"\n{report.answer(question, answers[question])}", flush=True)
    rows = [row for rows in answers.values() for row in rows]
    print("", *report.comparisons(rows), report.summary(rows), sep="\n\n")
    if options.write_docs:
        report.write_docs(answers, " ".join([parser.prog, *sys.argv[1:]]))
    if failed := [row.work for row in rows if row.is_below_floor]:
        sys.exit("\n  ".join(["Below their floors:", *failed]))


if __name__ == "__main__":
    main()
