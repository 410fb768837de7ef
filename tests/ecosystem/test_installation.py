"""A copy installed outside the checkout, in each way that people get one, runs the quickstart."""

import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What to give pip. The git URL has the last commit; the others have the working tree."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("system_site_packages", [False, True])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_the_quickstart(sources, source, system_site_packages, tmp_path):
    home, work = tmp_path / "venv", tmp_path / "work"
    venv.create(home, system_site_packages, symlinks=sys.platform != "win32")
    paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
    python, packages = Path(paths["scripts"], "python"), Path(paths["purelib"])
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", sources[source], cwd=tmp_path)
    # The dependencies are borrowed. Python does not read the .pth files in a borrowed folder, so
    # the editable copy stays out of reach.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    work.mkdir()
    shutil.copy(ROOT / "configs" / "quickstart.jsonnet", work)

    found = run(python, "-c", "import tango_safeloader as p; print(p.__file__)", cwd=work)
    assert Path(found.strip()).parent == packages / "tango_safeloader"
    assert (packages / "tango_safeloader" / "py.typed").exists()
    assert "profile" in run(python.with_name("tango-safeloader"), "--help", cwd=work)
    printed = run(
        python, "-m", "tango", "run", "quickstart.jsonnet", "-i", "tango_safeloader", cwd=work
    )
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) > 60
