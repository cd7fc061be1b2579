"""Result files: written, migrated, cut short, and mangled by spreadsheets."""

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.errors import BadInput
from allreduce_bench.results.reading import read_results
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.results.writing import CsvFile
from tests.support.results import collective_row, save, sweep, training_row


@pytest.fixture
def clean(tmp_path):
    return save(tmp_path / "r.csv", sweep(label="é, and; more", oversubscribed=True))


def rows_in(path):
    return read_results([path]).rows


def rewritten(change, delimiter=","):
    def rewrite(text):
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter).writerows(change(list(csv.reader(io.StringIO(text)))))
        return out.getvalue().encode()

    return rewrite


def cells(change, delimiter=","):
    return rewritten(lambda table: [list(map(change, row)) for row in table], delimiter)


SPREADSHEETS = {
    "semicolons and decimal commas": cells(lambda c: re.sub(r"(\d)\.(\d)", r"\1,\2", c), ";"),
    "quoted decimal commas": cells(lambda c: re.sub(r"(\d)\.(\d)", r"\1,\2", c)),
    "thousands": cells(lambda c: f"{int(c):,}" if c.isdecimal() else c),
    "tabs": cells(str, "\t"),
    "TRUE": cells(lambda c: c.upper() if c in ("true", "false") else c),
    "keywords in capitals": cells(lambda c: c.upper() if c in ("mpi", "cpu", "ok", "sum") else c),
    "byte-order mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "title and blank rows": rewritten(lambda t: [["Cluster A"], [], *t[:3], [""] * 9, *t[3:], []]),
    "columns moved": rewritten(lambda table: [row[::-1] for row in table]),
    "column added": rewritten(lambda table: [["mine", *row] for row in table]),
    "header in capitals": rewritten(lambda t: [[f" {c.upper()}" for c in t[0]], *t[1:]]),
    "header repeated": rewritten(lambda table: [*table[:5], table[0], *table[5:]]),
}


@pytest.mark.parametrize("name", SPREADSHEETS)
def test_a_spreadsheets_file_reads_like_a_clean_one(clean, name):
    wanted = rows_in(clean)
    clean.write_bytes(SPREADSHEETS[name](clean.read_text()))
    results = read_results([clean])
    assert (results.rows, results.warnings) == (wanted, [])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",67108864,", ",6.71E+07,", "line 26: size_bytes '6.71E\\+07' has lost digits"),
        (",2.001,,", ",#VALUE!,,", "line 2: time_us '#VALUE!' is not a number"),
        (",2.001,,", ",0,,", "line 2: time_us '0' is not above 0"),
        (",time_us,", ",time,", "line 2 has no time_us"),
        (",time_min_us,", ",time_us,", "two columns are named time_us"),
        ("collective/1", "collective/2", "Upgrade"),
        ("schema,", "", "not a results file"),
    ],
)
def test_damage_is_refused_with_its_cause(clean, old, new, cause):
    clean.write_text(clean.read_text().replace(old, new))
    with pytest.raises(BadInput, match=cause):
        rows_in(clean)


def test_a_line_cut_short_anywhere_never_gives_a_wrong_row(tmp_path):
    rows = [collective_row(label='a "b", c', equivalent_1p96sd_gib_s=0.125)] * 2
    path = save(tmp_path / "r.csv", rows)
    whole, (wanted, _) = path.read_bytes(), rows_in(path)
    for end in range(whole.rindex(b"\n", 0, -1) + 2, whole.rindex(b",") + 1):
        path.write_bytes(whole[:end])
        results = read_results([path])
        assert (results.rows, len(results.warnings)) == ([wanted], 1)
        save(path, rows[:1])
        assert rows_in(path) == [wanted] * 2


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "r.csv").open("wb") as file:
        file.truncate((1 << 30) + 1)
    with pytest.raises(BadInput, match="limit is 1 GiB"):
        rows_in(tmp_path / "r.csv")


def test_an_older_header_is_widened_and_keeps_the_users_columns(tmp_path):
    path = tmp_path / "r.csv"
    path.write_text(
        "mine,schema,run_id,backend,np,status,collective\nx,collective/1,r0,mpi,2,skipped,reduce\n"
    )
    save(path, [collective_row()])
    table = list(csv.DictReader(path.read_text().splitlines()))
    assert [(row["mine"], row["time_us"]) for row in table] == [("x", ""), ("", "10")]
    assert [row.run_id for row in rows_in(path)] == ["r0", "r1"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_appending_to_a_file_in_another_encoding_garbles_no_label(clean, encoding):
    clean.write_bytes(clean.read_text().encode(encoding))
    save(clean, [collective_row(label="Zoë")])
    assert {row.label for row in rows_in(clean)} == {"é, and; more", "Zoë"}


def test_appending_after_a_kill_inside_a_character_garbles_no_label(clean):
    content = clean.read_bytes()
    clean.write_bytes(content[: content.rindex("é".encode()) + 1])
    save(clean, [collective_row(label="Zoë")])
    assert [row.label for row in rows_in(clean)] == ["é, and; more"] * 24 + ["Zoë"]


def test_the_other_benchmarks_file_is_refused(clean):
    with pytest.raises(BadInput, match="holds collective/1 rows, not training/1"):
        CsvFile(clean, TrainingRow)


def test_six_digits_and_empty_cells(tmp_path):
    path = save(tmp_path / "t.csv", [training_row(img_sec=1 / 3, pass_=2)])
    (row,) = csv.DictReader(path.read_text().splitlines())
    assert (row["img_sec"], row["pass"], row["loss"]) == ("0.333333", "2", "")


@given(label=st.text("=+-@'\",;<é1", min_size=1))
def test_a_label_comes_back_whole_and_is_never_a_formula(tmp_path_factory, label):
    path = save(tmp_path_factory.mktemp("label") / "r.csv", [collective_row(label=label)])
    assert rows_in(path)[0].label == label
    assert next(csv.DictReader(path.read_text().splitlines()))["label"][0] not in "=+-@"
