import pytest

from muster_proto.util.decoding import decode

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["script: train.py\nname: café", "# Jürgen\u2019s nodes\r\ngpu01\r\n", "gpu01 slots=4\n"],
)
def test_a_file_reads_the_same_in_every_encoding(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_a_byte_that_no_encoding_has_spoils_only_itself():
    assert decode(b"# \x81\ngpu01\n") == "# \ufffd\ngpu01\n"
