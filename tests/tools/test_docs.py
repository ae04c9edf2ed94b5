"""The manual's examples run, and what it refers to exists."""

import re

import pytest
from helpers import ROOT
from processes import run_forked

PAGES = {page.name: page for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("name", sorted(name for name in PAGES if examples(PAGES[name])))
def test_examples_run(name, tmp_path):
    script = tmp_path / "example.py"
    hurry = "__import__('mkldnn_bn').compare.__kwdefaults__['seconds'] = 0"
    script.write_text("\n".join([hurry, *examples(PAGES[name]), "print('reached the end')"]))
    assert "reached the end" in run_forked(script).stdout


def test_public_functions_have_an_example_that_runs():
    code = """
        import doctest, torch, mkldnn_bn
        from torch import nn
        results = {"CacheInfo", "Comparison", "Report", "Verification", "__version__"}
        for name in set(mkldnn_bn.__all__) - results:
            text = getattr(mkldnn_bn, name).__doc__
            example = doctest.DocTestParser().get_doctest(text, globals(), name, None, None)
            assert example.examples, name
            assert not doctest.DocTestRunner().run(example).failed, name
    """
    assert run_forked(code).returncode == 0


def test_links_lead_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [
                    heading.replace(" ", "-").replace("'", "") for heading in headings
                ]


def test_support_table_names_real_tests():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    names = re.findall(r"`(test_\w+)`", PAGES["support.md"].read_text())
    assert names
    assert [name for name in names if f"def {name}(" not in sources] == []


def test_figures_are_those_of_the_recorded_run():
    assert run_forked(ROOT / "benchmarks/update_docs.py", "--check").returncode == 0
