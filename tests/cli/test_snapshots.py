import os
import subprocess

import pytest

from muster import BadInput
from muster.spec import provenance, snapshot
from muster_proto import job_pb2, snapshots
from muster_proto.job_pb2 import JobSpec


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(root, *arguments):
    who = "-c", "user.name=a", "-c", "user.email=a@example.org"
    return subprocess.check_output(["git", "-C", root, *who, *arguments], text=True).strip()


def repository(root, files):
    write(root, files)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(root, *arguments)


def spec_of(folder, *command, **fields):
    return JobSpec(workdir=bytes(folder), command=map(os.fsencode, command), **fields)


def names(root, *command, folder=""):
    files = snapshot.take(spec_of(root / folder, *command)).manifest.files
    return {os.path.relpath(os.fsdecode(file.path), root) for file in files}


def test_in_git_it_takes_what_git_does_not_ignore_and_musterignore_has_the_last_word(tmp_path):
    tracked = dict.fromkeys(["run/train.py", "gone.py", "big.bin", "table.csv"], "")
    repository(tmp_path, tracked | {".gitignore": "*.pt\nlocal*\nscratch.py\n"})
    repository(tmp_path / "inner", {"lib.py": "", "lib.bin": ""})
    (tmp_path / "gone.py").unlink()
    write(tmp_path, {"__pycache__/new.cpython-311.pyc": ""})
    write(
        tmp_path, dict.fromkeys(["new.py", "a.pt", "local.yaml", "local2.yaml", "scratch.py"], "")
    )
    write(tmp_path, {os.fsdecode(b"caf\xe9 \n.py"): "", ".musterignore": "*.bin\n!local.yaml\n"})
    assert names(tmp_path, "train.py", folder="run") == {
        *(".gitignore", ".musterignore", "run/train.py", "table.csv", "new.py", "local.yaml"),
        *("inner/lib.py", os.fsdecode(b"caf\xe9 \n.py")),
    }
    assert "scratch.py" in names(tmp_path, "scratch.py")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_outside_git_it_takes_code_and_small_configuration(tmp_path, encoding):
    root, wanted = tmp_path / "project", {"jobs/train.py", "pkg/a.py", "conf/a.yaml", "vocab.bin"}
    others = ["a.pt", ".cache/x.py", "env/pyvenv.cfg", "env/x.py", "old/b.py"]
    write(root, dict.fromkeys([*wanted, *others, *(f"labels/{n}.json" for n in range(1001))], ""))
    rules = "# mine\r\nold/ \r\n!vocab.bin\r\n".encode(encoding)
    write(root, {"large.json": bytes(2 << 20), ".musterignore": rules, "../shared.yaml": ""})
    (root / "data").symlink_to("/usr")
    taken = names(root, "train.py", "--config=../../shared.yaml", folder="jobs")
    assert taken == wanted | {"data", "../shared.yaml"}


def test_equal_content_is_one_block_and_only_content_makes_the_id(tmp_path):
    write(tmp_path, {"train.py": "a" * (snapshots.BLOCK_BYTES + 1), "one.py": "a", "empty.py": ""})
    first = snapshot.take(spec_of(tmp_path, "train.py"))
    assert sorted(map(len, first.blocks.values())) == [1, snapshots.BLOCK_BYTES]
    os.utime(tmp_path / "one.py", (1, 1))
    assert snapshot.take(spec_of(tmp_path, "train.py", "--other")) == first
    (tmp_path / "one.py").write_text("b")
    os.utime(tmp_path / "one.py", (1, 1))
    edited = snapshot.take(spec_of(tmp_path, "train.py"))
    assert snapshots.id_of(edited.manifest) != snapshots.id_of(first.manifest)


def test_too_much_is_refused_unread_with_the_largest_files_first(tmp_path):
    repository(tmp_path, {"train.py": "pass\n", "model.py": "#" * 2048})
    for name, size in (("small.pt", 1 << 30), ("huge.pt", 1 << 40)):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    listed = r"huge\.pt\s+1 GiB  small\.pt\s+2 KiB  model\.py\s+5 B  train\.py"
    with pytest.raises(BadInput, match=rf"(?s)200 MiB.*\.musterignore.*{listed}"):
        snapshot.take(spec_of(tmp_path, "train.py"))


def test_provenance_has_the_commit_and_only_code_makes_a_tree_dirty(tmp_path):
    build = '["2.6.0", "/t", "abc", ["nvidia_nccl_cu12-2.21.5.dist-info"], "12.4"]'
    spec = spec_of(tmp_path, "pkg.train", launcher=job_pb2.LAUNCHER_MODULE, torch_build=build)
    assert not provenance.provenance_of(spec).HasField("git_commit")
    repository(tmp_path, {"pkg/train.py": ""})
    write(tmp_path, {"out/report.json": ""})
    found = provenance.provenance_of(spec)
    assert (found.torch, found.cuda, found.nccl) == ("2.6.0", "12.4", "2.21.5")
    assert (found.git_commit, found.git_dirty) == (git(tmp_path, "rev-parse", "HEAD"), False)
    for change in ({"pkg/train.py": "1"}, {"pkg/train.py": "", "other/new.py": ""}):
        write(tmp_path, change)
        assert provenance.provenance_of(spec).git_dirty
    assert provenance.code_of(spec).script == bytes(tmp_path / "pkg/train.py")
