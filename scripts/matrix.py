"""Run the tests on each supported Python, with the oldest and the newest dependencies.

    python scripts/matrix.py [--rows 3.10-oldest,3.13] [--install-only] [pytest arguments]

Python 3.12 is `$PYTHON_3_12` if that is set, else `python3.12` on PATH; likewise the others.
Each row keeps an environment in `.venv-matrix/`. Delete it to pick up new releases. With `uv` on
PATH the rows install faster, and share one copy of torch's CUDA libraries.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROWS = ("3.10-oldest", "3.11", "3.12", "3.13", "3.14")
SHOWN = ("ai2-tango", "torch", "h5py", "numpy", "cloudpickle", "wrapt", "deflate")
PYTEST = ("-q", "-n", "2", "--dist", "worksteal")
TIMEOUT = 3600


class RowFailed(Exception):
    pass


def floors() -> list[str]:
    """Each dependency that has a lower bound in ``pyproject.toml``, pinned to that bound."""
    text = (ROOT / "pyproject.toml").read_text()
    block = text.partition("\ndependencies = [")[2].partition("\n]")[0]
    return [f"{name}=={least}" for name, least in re.findall(r'"([\w-]+)>=([\d.]+)', block)]


def find_python(version: str) -> str:
    variable = f"PYTHON_{version.replace('.', '_')}"
    if command := shutil.which(os.environ.get(variable, f"python{version}")):
        found = subprocess.run(
            [command, "-c", "import sys; print('%d.%d' % sys.version_info[:2], sys.executable)"],
            env={**os.environ, "PYENV_VERSION": version},  # Or pyenv's shim refuses to run.
            capture_output=True,
            text=True,
            timeout=60,
        )
        actual, _, executable = found.stdout.strip().partition(" ")
        if actual == version:
            return executable
    raise RowFailed(f"no Python {version}: put python{version} on PATH, or set {variable}")


def run(doing: str, *command: str | Path, env: dict[str, str] | None = None) -> None:
    try:
        subprocess.run(command, cwd=ROOT, env=env, check=True, timeout=TIMEOUT)
    except subprocess.SubprocessError:
        raise RowFailed(f"{doing} failed") from None


def install(row: str) -> Path:
    """The row's interpreter, in an environment that matches ``pyproject.toml``."""
    version, _, oldest = row.partition("-")
    folder = ROOT / ".venv-matrix" / row
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    stamp, wanted = folder / ".installed", (ROOT / "pyproject.toml").read_text()
    if not python.exists():
        run("making the environment", find_python(version), "-m", "venv", folder)
    if not stamp.exists() or stamp.read_text() != wanted:
        pip: list[str | Path] = [python, "-m", "pip", "install"]
        if uv := shutil.which("uv"):
            pip = [uv, "pip", "install", "--python", python]
        run("installing", *pip, "--quiet", "--editable", ".[test]", *(floors() if oldest else ()))
        stamp.write_text(wanted)
    return python


def versions(python: Path) -> str:
    program = (
        "import importlib.metadata as m, platform, sys; "
        "print(platform.python_version(), *(f'{n} {m.version(n)}' for n in sys.argv[1:]), sep=', ')"
    )
    return subprocess.check_output([python, "-c", program, *SHOWN], text=True, timeout=60).strip()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--rows", default=",".join(ROWS), help="default: %(default)s")
    parser.add_argument("--install-only", action="store_true", help="run no tests")
    options, for_pytest = parser.parse_known_args()
    results, failed = [], False
    for row in options.rows.split(","):
        if not re.fullmatch(r"3\.\d+(-oldest)?", row):
            parser.error(f"a row is named like 3.12 or 3.10-oldest; got {row!r}")
        print(f"== {row}", flush=True)
        used = ""
        try:
            python = install(row)
            used = f" (Python {versions(python)})"
            if not options.install_only:
                # `tango run -j` looks for `tango` on PATH.
                env = {**os.environ, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
                env.pop("PYTHONDONTWRITEBYTECODE", None)  # uv compiles nothing when it installs.
                run("tests", python, "-m", "pytest", *PYTEST, *for_pytest, env=env)
            results.append(f"{row}: {'installed' if options.install_only else 'passed'}{used}")
        except RowFailed as error:
            failed = True
            results.append(f"{row}: {error}{used}")
    print("", *results, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
