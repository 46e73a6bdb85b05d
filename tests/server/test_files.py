"""Text files, as editors and shells save them."""

import pytest

from actors_engine import ConfigError
from actors_engine.server.files import read_lines, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_every_usual_encoding_reads_alike(tmp_path, encoding, newline):
    text = "one \N{LINE SEPARATOR} é\n\n two 😀\n"
    path = tmp_path / "text"
    path.write_text(text, encoding, newline=newline)
    assert read_text(path) == text
    assert read_lines(path) == [(1, "one \N{LINE SEPARATOR} é".encode()), (3, "two 😀".encode())]


def test_an_invalid_byte_is_named_in_a_text_and_spoils_only_its_line(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(b"one\ncaf\xe9\n" + "joined".encode("utf-8-sig"))
    assert read_lines(path) == [(1, b"one"), (2, b"caf\xe9"), (3, b"joined")]
    with pytest.raises(ConfigError, match=r"not UTF-8 text \(at byte 7\)"):
        read_text(path)
