import re
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", "docs/saving.md", "docs/training.md", "docs/conversion.md"]
)
def test_a_page_s_examples_run(tmp_path, page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    run_python("\n".join(examples), cwd=tmp_path)


def test_the_demo_runs():
    assert "live state untouched" in run_python((ROOT / "examples/demo.py").read_text()).stdout


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
