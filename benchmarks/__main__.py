"""``python -m benchmarks``"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks import overheads, reading, report, scaling, startup
from benchmarks.measure import Effort

BENCHMARKS = {
    "startup": startup.epochs,
    "large-array": startup.large_array,
    "unchanged": reading.unchanged,
    "transfer": overheads.transfer,
    "vectors": reading.vectors,
    "images": reading.images,
    "gzip-rows": reading.gzip_rows,
    "gzip-bands": reading.gzip_bands,
    "gzip-tiles": reading.gzip_tiles,
    "larger-than-cache": reading.larger_than_cache,
    "transform": reading.transform,
    "ten-times": scaling.ten_times,
    "seed": overheads.seeding,
    "check": overheads.checking,
}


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
    parser.add_argument("--write-docs", action="store_true", help="update docs/performance.*")
    options = parser.parse_args()
    if options.repeats < 1 or options.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    if options.write_docs and options.only:
        parser.error("--write-docs replaces the whole table, so it cannot go with --only")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for fork and /proc")

    warnings.filterwarnings("ignore", "This DataLoader will create")
    effort, rows = Effort(options.repeats, options.seconds), []
    print(f"{report.machine()}\n\n{report.HEADING}", flush=True)
    with tempfile.TemporaryDirectory(prefix="tango_safeloader-benchmarks-") as folder:
        for name in options.only or BENCHMARKS:
            for row in BENCHMARKS[name](Path(folder), effort):
                rows.append(row)
                print(report.line(row), flush=True)
    print(f"\n{report.summary(rows)}")
    if options.write_docs:
        report.write_docs(rows, " ".join([parser.prog, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
