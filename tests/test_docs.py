"""The manual's examples run, its reference is up to date, and its links lead somewhere."""

import re
import runpy

import pytest
from harness import ROOT
from manual import blocks, follow, write_scans

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("benchmarks/*.md")]
PRINTS = {
    "README.md": r"Finished run",
    "own-dataset.md": r'(?s)Finished step "train".*Finished step "total"',
    "splits.md": r'Finished step "train"',
    "sweeps.md": r"lr 0.001: loss \d.*\nlr 0.01: loss \d",
    "early-stopping.md": r"(?s)stops early.*f1",
    "slow-loading.md": r'(?s)num_workers.*Finished step "spectra"',
    "outside-tango.md": r"^\s*$",
}
ELSEWHERE = {"tutorial.md", "hugging-face.md"}  # Below, and in tests/ecosystem.


def test_no_page_with_examples_is_left_out():
    with_examples = {p.name for p in PAGES if {"python", "sh"} & {kind for kind, _ in blocks(p)}}
    assert with_examples == PRINTS.keys() | ELSEWHERE


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name in PRINTS and blocks(p)], ids=lambda p: p.name
)
def test_a_pages_examples_run_and_leave_the_readers_file_alone(project, page):
    write_scans(project.folder / "scans.h5"), write_scans(project.folder / "other.h5", 200)
    before = (project.folder / "scans.h5").read_bytes()
    assert re.search(PRINTS[page.name], follow(project, page))
    assert (project.folder / "scans.h5").read_bytes() == before


def test_the_tutorial(project):
    page = ROOT / "docs" / "tutorial.md"
    output = follow(project, page)
    assert next(code for kind, code in blocks(page) if kind == "text") in output
    assert float(re.search(r"\n  f1 +([\d.]+)", output)[1]) > 0.9
    assert int(re.search(r"(\d+)% of \d+ are right. The first is [a-z]+", output)[1]) > 90
    assert (project.folder / "batch.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_of_a_dataset_class_trains_again_when_its_file_changes(project):
    for _, code in blocks(ROOT / "docs" / "how-to" / "own-dataset.md")[:2]:
        project.write(code.split()[1], code)
    trained = []
    for value in (255, None, 200):
        if value:
            write_scans(project.folder / "scans.h5", value)
        output = project.tango("scans.jsonnet", "-i", "scans.py", "-w", "workspace")
        trained.append('Starting step "train"' in output)
    assert trained == [True, False, True]


def test_the_examples_in_docstrings(project):
    write_scans(project.folder / "scans.h5")
    output = project.script("run_doctests.py")
    failures, tries = map(int, output.split()[-2:])
    assert not failures and tries > 10, output


def test_the_reference_is_that_of_the_docstrings():
    script = runpy.run_path(ROOT / "scripts" / "reference.py")
    for name, text in script["pages"]().items():
        assert (script["FOLDER"] / name).read_text("utf-8") == text, "Run `make docs`."


def test_links_as_plain_markdown_has_them():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
            name, _, anchor = target.partition("#")
            linked = page.parent / name if name else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, (page, target)
