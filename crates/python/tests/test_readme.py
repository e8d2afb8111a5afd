"""The README's Python example runs, and the manual's links lead somewhere.

Its Rust examples are the documentation tests of `allfold-tests`.
"""

import re
from pathlib import Path

import harness
import pytest

ROOT = Path(__file__).resolve().parents[3]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "tests/fixtures/README.md"]
CODE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return CODE.sub("", page.read_text())


def leads_somewhere(folder, link, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]


def test_the_pytorch_example_averages_the_gradients():
    pytest.importorskip("torch")
    blocks = CODE.findall((ROOT / "README.md").read_text())
    [example] = [code for language, code in blocks if language == "python"]
    with harness.started(example, 2) as job:
        for status, output, errors in harness.outputs(job):
            assert (status, output) == (0, "tensor([[0.5000, 0.5000, 0.5000, 0.5000]])\n"), errors


def test_links_between_pages_lead_somewhere():
    links = [(page, it) for page in PAGES for it in re.findall(r"\]\(([^):]+)\)", prose(page))]
    assert links
    assert [(page, it) for page, it in links if not leads_somewhere(page.parent, it, page)] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([^)#]+)", prose(ROOT / "README.md")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_pages_that_the_code_names_exist():
    folders = ["benchmarks", "crates", "scripts", "tests"]
    files = [it for folder in folders for it in (ROOT / folder).rglob("*") if it.is_file()]
    sources = [it for it in files if it.suffix in ("", ".py", ".rs", ".toml")]
    texts = [it.read_text(errors="ignore") for it in sources]
    links = {it for text in texts for it in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert links
    assert [it for it in links if not leads_somewhere(ROOT, it)] == []
