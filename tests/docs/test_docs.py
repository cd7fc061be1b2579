"""The manual's commands and examples, run as they are written."""

import re

import pytest

from allreduce_bench.results.rows import ROW_TYPES
from benchmarks import report
from tests.support.running import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(report.PAGES)]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def readme_commands(*, need_idle_cores):
    using = "".join(blocks("README.md", "sh")[1:])
    commands = re.findall(r"(?:[^'\n]|'[^']*')+", using)
    return [one for one in commands if bool(re.search(" (tune|links) ", one)) == need_idle_cores]


@pytest.mark.slow
@pytest.mark.alone
def test_the_readmes_commands_that_need_idle_cores(tmp_path):
    links, tune = readme_commands(need_idle_cores=True)
    assert "Bandwidth" in run(links, cwd=tmp_path).ok().out
    assert run(tune, cwd=tmp_path).ok().out


@pytest.mark.slow
def test_the_readmes_other_commands(tmp_path):
    installing = blocks("README.md", "sh")[0]
    for target in re.findall(r"^make (\w+)", installing, re.MULTILINE):
        run(f"make --dry-run {target}").ok()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for command in readme_commands(need_idle_cores=False):
        finished = run(command, cwd=tmp_path)
        if " accept " in command:
            assert finished.code == 1 and "or a --baseline" in finished.out, finished
        else:
            assert finished.ok().out
    assert (tmp_path / "sweep.png").exists()
    assert "TinyGPT trains at" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["plan", "alltoallv", "overlap"])
def test_a_pages_commands(tmp_path, page):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    out = run(["sh", "-ec", "".join(blocks(f"docs/{page}.md", "sh"))], cwd=tmp_path).ok().out
    assert {"plan": "PROJECTION", "alltoallv": "receives 9 MiB", "overlap": "slowdown"}[page] in out


@pytest.mark.slow
def test_the_python_examples(tmp_path):
    for code in blocks("docs/backends.md", "python"):
        (tmp_path / code.split()[1]).write_text(code)
    *_, own_backend, function = blocks("docs/backends.md", "sh")
    assert len(re.findall(r"^mine:Mine .* ok$", run(own_backend, cwd=tmp_path).ok().out, re.M)) == 2
    assert run(function, cwd=tmp_path).ok().out.count("ok") == 2


@pytest.mark.slow
def test_the_example_of_a_model(tmp_path):
    (code,) = blocks("docs/training.md", "python")
    (tmp_path / code.split()[1]).write_text(code)
    out = run(blocks("docs/training.md", "sh")[1], cwd=tmp_path).ok().out
    assert "framework torch" in out and "gradients 84 B" in out


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4), ids=["numpy", "shared", "PyTorch", "Keras"])
def test_the_librarys_examples(tmp_path, number):
    code, command = (blocks("docs/library.md", language)[number] for language in ("python", "sh"))
    (tmp_path / code.split()[1]).write_text(code)
    (shown,) = re.findall(r"print\(.*  # (.*)", code)
    assert shown in re.sub(r"\[1,0\]<stdout>:", "", run(command, cwd=tmp_path).ok().out)


@pytest.mark.parametrize("name", ["docs/performance.md", "benchmarks/README.md"])
def test_the_tables_of_figures_are_made_from_the_saved_csv(name):
    page, figures = (ROOT / name).read_text(), report.read(report.PUBLISHED)
    assert report.with_tables(page, figures) == page
    emptied = re.sub(r"(<!-- peers: .*\n)(?:\|.*\n)+", r"\1", page)
    assert "\n|---" not in emptied and report.with_tables(emptied, figures) == page


def test_every_column_has_a_row_in_the_reference():
    documented = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/csv.md").read_text(), re.M))
    assert {column for kind in ROW_TYPES.values() for column in kind.columns()} <= documented


def test_the_architecture_page_shows_the_tree_as_it_is():
    shown = set(
        re.findall(r"^\| `([\w/]+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    )
    packages = [path.parent for path in ROOT.glob("*_bench/**/__init__.py")]
    assert {str(folder.relative_to(ROOT)) for folder in packages} <= shown
    assert all((ROOT / folder).is_dir() for folder in shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles]
