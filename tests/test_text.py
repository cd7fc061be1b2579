import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.text import decode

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
