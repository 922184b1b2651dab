import pytest

from muster.errors import BadInput
from muster.runtime.batch.hosts import read_hostfile


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "hosts").write_text(content)
        return read_hostfile(str(tmp_path / "hosts"))

    return read


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("".join(f"r{n}-[1-9999]\n" for n in range(20_000)), "hosts:2: .* more than 10000 hosts"),
        ("a[1-9999]\n" * 20_000, "hosts:11: hosts are named more than"),
        ("u" * 90_000 + "@a[1-9999]", "is not a host's name"),
        ("a" + " " * 1_000_000 + "b", "'b' is not slots=N"),
    ],
    ids=["many ranges", "one range many times", "a long name", "a long gap"],
)
def test_a_hostfile_past_the_limits_is_refused(read, content, words):
    with pytest.raises(BadInput, match=words):
        read(content)


def test_a_host_may_be_named_once_for_each_slot(read):
    assert len(read("a[1-2000]\n" * 8)) == 2000
    assert read("a  slots\t=  4\nfe80::1\n") == {"a": 4, "fe80::1": None}
