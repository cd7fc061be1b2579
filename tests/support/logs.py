"""The sample logs of other tools, and what tests ask of their rows."""

from tests.support.running import ROOT

FOLDER = ROOT / "tests" / "importers" / "logs"


def log(name, *changes):
    """A sample's text, with each (old, new) of `changes` made."""
    (path,) = FOLDER.glob(f"{name}.*")
    text = path.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text


def without(text, *parts):
    """Less the lines that hold any of `parts`."""
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if not any(part in line for part in parts))


def facts(finished, columns):
    """Each row's cells in `columns`, with `-` for an empty one."""
    return [" ".join(row[name] or "-" for name in columns.split()) for row in finished.rows]


def launches(finished):
    return len(set(finished.column("run_id")))
