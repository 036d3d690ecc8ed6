import io

import pytest

from planbus.common.files import read_lines, read_text
from planbus_schemas.errors import BadInput

TEXT = "a: café\r\nb: 目標\rc: \u2028\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_is_read_with_any_line_ends(tmp_path, encoding):
    (path := tmp_path / "p").write_bytes(raw := TEXT.encode(encoding))
    assert read_text(path, "plan") == "a: café\nb: 目標\nc: \u2028\n"
    assert list(read_lines(io.BytesIO(raw), "p")) == ["a: café", "b: 目標", "c: \u2028"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("text", [TEXT, "a: 1"])
def test_utf16_and_utf32_are_refused_by_name(tmp_path, encoding, text):
    (path := tmp_path / "p").write_bytes(raw := text.encode(encoding))
    with pytest.raises(BadInput, match=r"Cannot read the plan .*p, line 1: .*UTF-16.*as UTF-8"):
        read_text(path, "plan")
    with pytest.raises(BadInput, match=r"Cannot read p, line 1: .*UTF-16.*as UTF-8"):
        list(read_lines(io.BytesIO(raw), "p"))


def test_a_bad_byte_in_a_stream_is_named_by_its_line():
    with pytest.raises(BadInput, match="line 3: the byte 0xE9 is not valid UTF-8"):
        list(read_lines(io.BytesIO(b"{}\r\n{}\n\xe9\n"), "w"))
