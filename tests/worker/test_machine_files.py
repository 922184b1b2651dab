import pytest

from muster_proto.util.files import FileError
from muster_worker.hardware.machine_file import read_machine_file

GOOD = """\
model: Café GPU
memory_gib: 8
links: |
  X    NV2  SYS
  NV2  X    SYS
  SYS  SYS  X
p2p: all
faults:
  - {kind: p2p-hang, pairs: [[1, 0]]}
  - kind: collective-error
    cured_by: {NCCL_NVLS_ENABLE: 0}
"""


def read(tmp_path, content):
    path = tmp_path / "m.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_machine_file(path)


def test_values_mean_what_their_author_meant(tmp_path):
    machine = read(tmp_path, GOOD)
    assert machine.faults[0].pairs == [[0, 1]]
    assert machine.faults[1].cured_by == {"NCCL_NVLS_ENABLE": "0"}
    assert [link.nvlinks for link in machine.pairs()] == [2, 0, 0]


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.encode("cp1252"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("  SYS", "\tSYS").replace("\n\tSYS", "\n  SYS"),
        GOOD.replace(" ", "\u00a0"),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, GOOD)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "memory_gib",
            "memory_gb",
            "m.yaml:2: memory_gb: unknown key here; did you mean 'memory_gib'?",
        ),
        ("gib: 8", "gib: lots", "m.yaml:2: memory_gib: 'lots' should be a valid number"),
        ("model: Café GPU\n", "", "the key 'model' is missing"),
        ("NV2  X    SYS", "NV2  X", "m.yaml:5: links: GPU 1's row has 2 cells"),
        ("NV2  X    SYS", "NV2  X    PHX", "m.yaml:5: links: the cell of GPUs 1 and 2 is 'PHX'"),
        ("SYS  SYS  X", "PIX  SYS  X", "m.yaml:6: links: the cell of GPUs 2 and 0 is 'PIX', but"),
        ("[1, 0]", "[1, 3]", "m.yaml:9: faults[0].pairs[0]: there is no GPU 3"),
        ("[1, 0]", "[1, 1]", "m.yaml:9: faults[0].pairs[0]: [1, 1] is not a pair"),
        ("p2p-hang", "p2p-hung", "m.yaml:9: faults[0]: 'p2p-hung' is not one of"),
        (
            "cured_by",
            "cure_by",
            "m.yaml:11: faults[1].cure_by: unknown key here; did you mean 'cured_by'?",
        ),
        ("p2p: all", "p2p: all\np2p: none", "m.yaml:8: the key 'p2p' appears twice"),
        ("p2p: all", "p2p: [all", "this is not valid YAML"),
        (GOOD, "", "holds none"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, old, new, message):
    with pytest.raises(FileError) as error:
        read(tmp_path, GOOD.replace(old, new))
    assert message in str(error.value)


def test_an_alias_bomb_is_refused(tmp_path):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(FileError, match="expands"):
        read(tmp_path, "\n".join(["l0: &l0 [x]", *levels]))
