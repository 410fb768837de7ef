"""Runs a Python command in a fork of a process that has imported torch and Tango already.

Those imports are most of a command's time. The package itself is imported afresh by each command.
Run as a script, this file is that process. Set TEST_COLD_START to start each command anew.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

LIBRARIES = ("h5py", "torch._dynamo", "tango.__main__", "tango.integrations.torch")
READ_AT_START = ("PYTHON", "OMP_", "MKL_", "HDF5_", "LD_", "LC_", "TANGO_LOG", "COLUMNS")


def read_at_start(environment):
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(READ_AT_START) and name != "PYTHONPATH"
    }


class WarmStart:
    def __init__(self, environment):
        self.environment = {**environment, "PYTHONPATH": "", "TEST_MARK": "0" * 32}
        self.server = None
        self.restart()

    def restart(self):
        self.close()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.server = subprocess.Popen([sys.executable, __file__], env=self.environment, **pipes)

    def close(self):
        if self.server:
            self.server.kill()
            self.server.communicate()

    def can_run(self, command, environment):
        folders = {*environment["PYTHONPATH"].split(os.pathsep)} - {os.path.dirname(__file__)}
        return (
            command[0] == sys.executable
            and (command[1] in ("-m", "-c") or not command[1].startswith("-"))
            and read_at_start(environment) == read_at_start(self.environment)
            and not any(Path(folder, "sitecustomize.py").exists() for folder in folders)
        )

    def run(self, command, cwd, environment, errors_to, pipe):
        """The exit status and the output. With no `errors_to`, errors are in the output."""
        os.mkfifo(pipe)
        try:
            request = [command[1:], str(cwd), environment, errors_to, str(pipe)]
            print(json.dumps(request), file=self.server.stdin, flush=True)
            output = pipe.read_text("utf-8")
            return int(self.server.stdout.readline()), output
        except BaseException:  # After a timeout, the server would answer the wrong request.
            self.restart()
            raise
        finally:
            pipe.unlink()


def serve():
    """Returns only in a fork, with the request that it is to carry out."""
    import gc
    import importlib

    sys.modules["triton"] = None  # It serves GPUs, and complains at exit once it has been frozen.
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    with open(0, closefd=False) as requests:
        for line in requests:
            if not (child := os.fork()):
                return json.loads(line)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def become(arguments, cwd, environment, errors_to, pipe):
    import ctypes
    import runpy
    import tempfile
    import types

    import numpy
    import torch

    for number, path in enumerate((os.devnull, pipe, errors_to or pipe)):
        opened = os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(cwd)
    # In place, as /proc shows only the first environment, and stray processes are found by it.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(b"TEST_MARK"), environment["TEST_MARK"].encode(), 32)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    numpy.random.seed()
    torch.seed()

    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    first = {"-c": "", "-m": cwd}.get(arguments[0], os.path.dirname(os.path.abspath(arguments[0])))
    sys.path[:1] = [first, *filter(None, environment["PYTHONPATH"].split(os.pathsep))]
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.modules.pop(f"{arguments[1]}.__main__", None)
        runpy._run_module_as_main(arguments[1])
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], vars(main))
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(arguments[0])
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    become(*serve())
