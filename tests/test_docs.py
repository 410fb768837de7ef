"""The manual's examples run, and its links lead somewhere."""

import json
import re

import h5py
import numpy as np
import pytest
from harness import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def has_own_configs(page):
    """Those of layouts.md need other files, which tests/datasets makes for them."""
    return page.name != "layouts.md" and blocks(page, "jsonnet")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(project, page):
    """One process for each page, with a new folder and new globals for each example."""
    examples = blocks(page, "python")
    listing = project.write("examples.json", json.dumps(examples))
    assert project.script("run_examples.py", listing).count("example ran") == len(examples)


@pytest.mark.parametrize("page", [p for p in PAGES if has_own_configs(p)], ids=lambda p: p.name)
def test_config_examples(project, page):
    """They run on the reader's own scans.h5, which must come to no harm."""
    with h5py.File(project.folder / "scans.h5", "w") as file:
        file["images"], file["labels"] = np.full((100, 8, 8), 255, "uint8"), np.arange(100) % 10
    before, modules = (project.folder / "scans.h5").read_bytes(), []
    for code in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", code):
            modules += ["-i", project.write(name[1], code).name]
    for config in blocks(page, "jsonnet"):
        path = project.write("example.jsonnet", config)
        output = project.tango(path, *modules, env={"PYTHONPATH": ""})
        assert "Finished run" in output
        assert "Total: 6400.00" in output or page.name != "README.md"
    assert (project.folder / "scans.h5").read_bytes() == before


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
            name, _, anchor = target.partition("#")
            linked = page.parent / name if name else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, (page, target)
