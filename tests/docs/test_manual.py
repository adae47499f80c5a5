import re
import sys

import manual
import pytest
from shell import REPO

PAGES = [page for page in [*REPO.glob("*.md"), *REPO.glob("docs/*.md")] if page.name not in manual.ON_SLURM]


@pytest.mark.parametrize("page", sorted(filter(manual.code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(sh, page):
    assert "the page has run" in sh.run(sys.executable, manual.__file__, page).stdout


@pytest.mark.parametrize("page", [REPO / "README.md", REPO / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_outside_the_manual_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (REPO / target).exists()] == []


@pytest.mark.quick
def test_the_architecture_names_every_package_and_only_what_exists():
    source, text = REPO / "monarch_hpc", (REPO / "docs/architecture.md").read_text()
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", text)) - {"monarch_hpc/", "tests/", "train.py"}
    assert [path for path in sorted(named) if not (source / path).exists()] == []
    assert {f"{path.parent.name}/" for path in source.glob("*/__init__.py")} <= named
    code = "".join(path.read_text() for path in source.rglob("*.py"))
    names = set(re.findall(r"`(?:wire\.)?([A-Z]\w+|\w+_\w+)[`.(]", text)) - {"AppDef"}
    assert [name for name in sorted(names) if not re.search(rf"\b{name}\b", code)] == []
