"""Running the real commands in a folder of their own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import psutil

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
TIMEOUT = 580
CLEAN = "forkserver" if sys.platform == "linux" else "spawn"
"""This system's start method for workers that are not forks."""


def ref(step):
    return {"type": "ref", "ref": step}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def common_environment():
    return {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUTF8": "1",
        # Unbuffered, print() writes word by word, and processes that share a pipe mix their lines.
        "PYTHONUNBUFFERED": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }


def installed(command):
    """With a script of this environment in place of its name."""
    if command[0] in ("tango", "tango-safeloader", "torchrun"):
        python = [sys.executable] if os.name == "posix" else []
        command = (*python, Path(sys.executable).with_name(command[0]), *command[1:])
    return list(map(str, command))


class Project:
    warm_starts = []
    """They take turns, so that two commands in a row differ in their hashes and addresses."""

    def __init__(self, folder, programs=None):
        self.folder = folder
        self.programs = programs
        self.temporary = Path(tempfile.mkdtemp())  # Short, since it may hold sockets.
        self.mark = uuid.uuid4().hex

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def add(self, *names):
        """Copy files from the `programs` folder beside the test. Returns the first one's path."""
        copies = [shutil.copy(self.programs / name, self.folder) for name in names]
        return Path(copies[0])

    def script(self, name, *arguments, **options):
        """Run a file of the `programs` folder beside the test, from the project's folder."""
        return self.run(sys.executable, self.add(name), *arguments, **options)

    def config(self, name="config.json", /, **steps):
        return self.write(name, json.dumps({"steps": steps}))

    def environment(self, more):
        return {
            **common_environment(),
            "PYTHONPATH": os.pathsep.join([str(self.folder), str(SUPPORT)]),
            "TMPDIR": str(self.temporary),
            "TEST_MARK": self.mark,
            "TEST_PIDS": str(self.folder / "pids"),
            **{name: str(value) for name, value in dict(more).items()},
        }

    def start(self, *command, cwd=None, env=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        return subprocess.Popen(
            installed(command), cwd=cwd or self.folder, env=self.environment(env), **pipes | options
        )

    def finish(self, process, fails=False):
        try:
            output = process.communicate(timeout=TIMEOUT)[0]
        finally:
            process.kill()
        assert bool(process.returncode) == fails, output
        return output

    def run(self, *command, fails=False, cwd=None, env=(), **options):
        command, environment, starts = installed(command), self.environment(env), self.warm_starts
        may_share = starts and options.keys() <= {"stderr"}
        if not (may_share and starts[0].can_run(command, environment)):
            return self.finish(self.start(*command, cwd=cwd, env=env, **options), fails)
        starts.reverse()
        errors_to = os.devnull if options else None
        pipe = self.temporary / "output"
        status, output = starts[0].run(command, cwd or self.folder, environment, errors_to, pipe)
        assert bool(status) == fails, output
        return output

    def python(self, code, *arguments, name="script.py", **options):
        return self.run(sys.executable, self.write(name, code), *arguments, **options)

    def tango(self, config, *arguments, package=True, **options):
        included = ("-i", "tango_safeloader") if package else ()
        return self.run("tango", "run", config, *included, *arguments, **options)

    def pids(self):
        """The workers in which toy.note_pid() ran since the last call."""
        notes = list((self.folder / "pids").glob("*"))
        for note in notes:
            note.unlink()
        return {int(note.name) for note in notes}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def assert_nothing_left(self):
        alive = self.processes()
        try:
            wait_until(lambda: not self.processes(), seconds=20)
        finally:
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        # Not ours: Tango's locks and work folders, and torch's compiler cache and launcher logs.
        ours = ("tango_safeloader", "pymp-")
        assert not [path for path in self.temporary.iterdir() if path.name.startswith(ours)]
        shutil.rmtree(self.temporary)
