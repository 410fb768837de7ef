import ast

from harness import ROOT

import tango_safeloader

LAYERS = [
    ["compat", "errors", "machine"],
    ["handles"],
    ["pickling"],
    ["workers"],
    ["loading"],
    ["hdf5"],
    ["steps"],
    ["cli", "demo", "__init__"],
]


def test_imports_point_only_downwards():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    package, upward = ROOT / "tango_safeloader", []
    for path in package.rglob("*.py"):
        own = level[path.relative_to(package).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = []
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            for top, *rest in (name.split(".") for name in names):
                if top == "tango_safeloader" and level.get((rest or [""])[0], len(LAYERS)) > own:
                    upward.append((str(path), rest))
    assert upward == []


def test_the_public_names():
    assert sorted(tango_safeloader.__all__) == [
        "BlockShuffleSampler",
        "HDF5Dataset",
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
