import ast
import graphlib
import inspect
import subprocess
import sys
from collections import Counter

import pytest
from harness import ROOT

import tango_safeloader

LAYERS = [
    ["_util"],
    ["_hdf5"],
    ["_handles"],
    ["_pickling"],
    ["_workers"],
    ["_loader"],
    ["_dataset"],
    ["_steps"],
    ["_cli", "_stored_names", "demo", "__init__", "__main__"],
]
PACKAGE = ROOT / "tango_safeloader"


def imports():
    """For each module of the package, those that it imports, even within a function."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "tango_safeloader").rglob("*.py")
    }
    graph = {module: set() for module in modules}
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in modules else node.module for name in names}
    return {module: imported & modules.keys() for module, imported in graph.items()}


@pytest.mark.slow
def test_imports_point_only_downwards():
    levels = {name: number for number, names in enumerate(LAYERS) for name in names}

    def level(module):
        return levels[[*module.split("."), "__init__"][1]]

    graph = imports()
    assert "tango_safeloader._workers.start.context" in graph["tango_safeloader._loader.loader"]
    assert [(a, b) for a in graph for b in graph[a] if level(b) > level(a)] == []
    graphlib.TopologicalSorter(graph).prepare()  # Raises for a cycle within a layer.


def test_the_public_names():
    assert sorted(tango_safeloader.__all__) == [
        "BalancedSampler",
        "BlockShuffleSampler",
        "BucketBatchSampler",
        "HDF5Dataset",
        "PadCollator",
        "Problem",
        "Report",
        "SafeCollator",
        "SafeDataLoader",
        "SafeLoaderStep",
        "UnpicklableError",
        "check",
        "get_context",
        "lazy",
        "portable",
        "register_handle",
        "safeloader_step",
    ]
    assert all(getattr(tango_safeloader, name).__doc__ for name in tango_safeloader.__all__)


def test_storage_needs_neither_torch_nor_tango():
    program = ROOT / "tests" / "programs" / "import_storage.py"
    assert subprocess.check_output([sys.executable, program, ROOT], text=True).split() == ["h5py"]


@pytest.mark.parametrize("name", sorted({*tango_safeloader.__all__} - {"HDF5Dataset"}))
def test_the_source_of_a_public_name_can_be_shown(name):
    """HDF5Dataset's stored module is the package itself, where inspect does not find it."""
    assert f" {name}" in inspect.getsource(getattr(tango_safeloader, name))


def test_the_names_of_files_and_classes_occur_once():
    paths = list(PACKAGE.rglob("*.py"))
    classes = [
        node.name
        for path in paths
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef) and path.name != "demo.py"
    ]
    for names in (classes, [path.name for path in paths]):
        assert [name for name, count in Counter(names).items() if count > 1] == []


def test_the_flag_runs_none_of_the_users_files(project):
    """`-i` imports the top-level namesake of each subpackage that has an __init__.py."""
    names = {path.stem for path in PACKAGE.rglob("*")} | {"cli", "steps", "workers", "datasets"}
    for name in names - sys.stdlib_module_names - {"__init__", "__main__", "__pycache__"}:
        project.write(f"{name}.py", "raise SystemExit('imported by mistake')")
    config = project.config(file={"type": "tango_safeloader.demo.MakeStripes", "rows": 4})
    assert "Finished run" in project.tango(config)
