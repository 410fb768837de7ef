"""A folder behind a FUSE mount that answers late, and counts what it is asked."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_SOURCE = Path(__file__).with_name("delayed_mount.c")
_COUNTED = ("bytes", "reads", "stats", "opens")


class CannotMount(Exception):
    """This machine lacks a C compiler, libfuse 3.12, or the right to mount."""


@dataclass
class Mount:
    path: Path
    _shared: np.ndarray

    def counts(self) -> dict[str, int]:
        return dict(zip(_COUNTED, self._shared.tolist(), strict=False))

    def fail_reads(self, failing: bool = True) -> None:
        self._shared[len(_COUNTED)] = failing


@contextmanager
def mounted(folder: Path, delay: float, caches_stats: bool = True) -> Iterator[Mount]:
    """``delay`` is the seconds that each request takes."""
    with tempfile.TemporaryDirectory() as name:
        program, point, counts = (Path(name, each) for each in ("program", "mount", "counts"))
        try:
            flags = subprocess.check_output(
                ["pkg-config", "--cflags", "--libs", "fuse3"], text=True
            )
            subprocess.run(["cc", "-o", program, _SOURCE, *flags.split()], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CannotMount(f"It needs a C compiler, fuse3 and libfuse3-dev: {error}") from None
        point.mkdir()
        shared = np.memmap(counts, np.int64, "w+", shape=len(_COUNTED) + 1)
        settings = map(str, (round(delay * 1e6), 3600 * caches_stats))
        command = [program, folder, point, counts, *settings]
        # FUSE's watchdog complains when it finds the folder already unmounted.
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                while not point.is_mount():
                    if server.poll() is not None:
                        raise CannotMount("FUSE cannot mount here.")
                    time.sleep(0.01)
                yield Mount(point, shared)
            finally:
                server.terminate()
