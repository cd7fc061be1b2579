import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.errors import BadInput
from allreduce_bench.text import decode, detect_encoding, read_text

WESTERN = "abc ,;#=\n01éüßñ€“µ±"
LINE = "label,time\nZoë’s “rack” €5,1 µs\n"  # noqa: RUF001


@given(st.text(WESTERN + "日本語Ж\x1b[😀"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_unicode_text_comes_back(text, encoding):
    assert decode(f"{text}\n".encode(encoding)) == f"{text}\n"


@pytest.mark.parametrize("text", [LINE, LINE * 500, "é\n", "# €\n", "a\n" * 9000 + "Zoë,1\n"])
def test_windows_1252(text):
    assert decode(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_file_cut_at_any_byte_keeps_its_whole_lines(encoding):
    content = (LINE * 2).encode(encoding)
    for end in range(len(LINE.encode(encoding)), len(content)):
        assert decode(content[:end]).startswith(LINE)


@given(st.binary())
def test_stray_bytes_do_not_lose_the_lines_around_them(noise):
    text = decode(b"first\n" + noise + b"\nlast\n")
    assert text.startswith("first\n") and text.endswith("\nlast\n")


@pytest.fixture
def read(tmp_path):
    def read_(content):
        (tmp_path / "file").write_bytes(content)
        return read_text(tmp_path / "file")

    return read_


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["label,café", "label,café\n"])
def test_a_file_that_ends_in_an_accent(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("last", "é€😀")
def test_utf_8_that_a_kill_cut_inside_its_last_character(read, last):
    assert read(f"label,Zoë\nlabel,caf{last}".encode()[:-1]) == "label,Zoë\nlabel,caf\ufffd"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_large_ascii_file_with_one_late_name(read, encoding):
    text = "label,rack1\n" * 300_000 + "label,Zoë\n" + "label,rack2\n" * 10
    assert read(text.encode(encoding)).splitlines()[300_000] == "label,Zoë"


def test_an_ascii_start_may_go_on_in_utf_8():
    assert detect_encoding(b"label,rack1\n") == "utf-8"


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, "label,café".encode("cp1252"))
    os.close(writer)
    assert read_text(Path(f"/dev/fd/{reader}")) == "label,café"
    os.close(reader)


@pytest.mark.parametrize(
    ("start", "remedy"),
    [(b"PK\x03\x04", "unpack it"), (b"\xd0\xcf\x11\xe0", "as CSV"), (b"\x1f\x8b\x08", "gunzip")],
)
def test_spreadsheets_and_archives_are_refused(read, start, remedy):
    with pytest.raises(BadInput, match=remedy):
        read(start + bytes(100))
