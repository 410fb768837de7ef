"""The manual's examples run, and its links lead somewhere."""

import re

import h5py
import numpy as np
import pytest
from harness import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(project, page):
    """One process for each page, with a new folder and new globals for each example."""
    examples = blocks(page, "python")
    program = f"""
import os
for number, code in enumerate({examples!r}):
    os.mkdir(folder := os.path.join({str(project.folder)!r}, str(number)))
    os.chdir(folder)
    exec(compile(code, f"example {{number}}", "exec"), {{"__name__": "__main__"}})
    print("example ran")
"""
    assert project.python(program).count("example ran") == len(examples)


@pytest.mark.parametrize(
    "config", [b for p in PAGES for b in blocks(p, "jsonnet")], ids=lambda _: ""
)
def test_config_examples(project, config):
    with h5py.File(project.folder / "scans.h5", "w") as file:
        file["images"], file["labels"] = np.ones((100, 8, 8), "float32"), np.arange(100) % 10
    assert "Finished run" in project.tango(project.write("example.jsonnet", config))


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
