import pytest

from tests.support.running import in_process, read_rows


@pytest.fixture
def imported(tmp_path):
    """Imports a log, given as a path, text or bytes, into the test's one CSV."""

    def import_(log, *flags):
        if isinstance(log, str | bytes):
            (tmp_path / "log").write_bytes(log.encode() if isinstance(log, str) else log)
            log = tmp_path / "log"
        finished = in_process("import", log, "--csv", tmp_path / "r.csv", *flags)
        finished.rows = read_rows(tmp_path / "r.csv")
        return finished

    return import_
