import contextlib
import os
import sqlite3
from pathlib import Path

import pytest

from muster_coordinator.auth import credentials
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.state.ledger import Ledger
from muster_coordinator.storage import logs, state_folder, store
from muster_proto import job_pb2
from muster_proto.service_pb2 import LogChunk, LogPosition, PushLogsRequest
from muster_proto.state_pb2 import Job

FIXTURES = Path(__file__).parents[1] / "fixtures"


def restored(tmp_path, name):
    with sqlite3.connect(tmp_path / name) as connection:
        connection.executescript((FIXTURES / f"{name}-schema-1.sql").read_text())
    connection.close()
    return tmp_path / name


def test_databases_of_the_first_schema_open_whole(tmp_path):
    database = store.Store(restored(tmp_path, "muster"))
    cluster = SharedQueue(database, 0)
    assert cluster.jobs.find("1").info.state == job_pb2.JOB_STATE_CANCELLED
    queued = cluster.jobs["2"]
    with cluster.jobs.changing(0, queued):
        assert (queued.info.owner, list(queued.spec.environment)) == ("ann", [b"A=1"])
    assert cluster.nodes["a"].record.drained_gpus == {1: "loud fan"}
    assert credentials.identify(database, "an old secret", 0) == ("user", "ann", False)
    chunks, _ = logs.Logs(restored(tmp_path, "logs")).read("1", 0)
    assert [chunk.data for chunk in chunks] == [b"hello\n"]


def test_a_migration_is_all_or_nothing_and_a_newer_schema_is_refused(tmp_path):
    path, first, second = tmp_path / "db", "CREATE TABLE a (x)", "CREATE TABLE b (x)"
    store.Database(path, [first], durable=True).rows("INSERT INTO a VALUES (7)")
    with pytest.raises(store.StoreError):
        store.Database(path, [first, f"{second}; nonsense"], durable=True)
    assert store.Database(path, [first, second], durable=True).rows("SELECT x FROM a") == [(7,)]
    with pytest.raises(store.StoreError, match="newer Muster"):
        store.Database(path, [first], durable=True)


def test_history_is_bounded_and_ids_are_never_used_again(monkeypatch):
    monkeypatch.setattr(store, "KEPT_JOBS", 2)
    database = store.Store()
    for state in [job_pb2.JOB_STATE_QUEUED, *[job_pb2.JOB_STATE_FAILED] * 4]:
        database.add_job(job := Job(info={"state": state}), "")
        database.save_job(job)
    Ledger(database).book()
    assert sorted(database.tidy()) == ["2", "3"]
    assert database.job("1") and not database.job("2") and database.add_job(Job(), "") == 6


def push(log, job, offset, data):
    positions = {"start": LogPosition(offset=offset), "end": LogPosition(offset=offset + 1)}
    request = PushLogsRequest(job_id=job, attempt_id="x", chunks=[LogChunk(data=data)], **positions)
    return log.append("a", request).offset


def everything(log, job):
    cursor, output = 0, b""
    while (page := log.read(job, cursor))[0]:
        output, cursor = output + b"".join(chunk.data for chunk in page[0]), page[1]
    return output


def test_a_repeated_or_misplaced_push_adds_nothing():
    log = logs.Logs()
    assert [push(log, "1", offset, b"%d" % offset) for offset in (0, 0, 5, 1)] == [1, 1, 1, 2]
    assert everything(log, "1") == b"01"


def test_logs_are_bounded_for_each_job_and_in_all(monkeypatch):
    for name, size in (("HEAD_BYTES", 300), ("JOB_BYTES", 1000), ("TOTAL_BYTES", 2000)):
        monkeypatch.setattr(logs, name, size)
    log = logs.Logs()
    for job in "123":
        for number in range(200):
            push(log, job, number, b"line %d\n" % number)
    kept = everything(log, "2")
    assert kept.startswith(b"line 0\n") and kept.endswith(b"line 199\n")
    assert kept.count(b"dropped") == 1 and len(kept) < 1000
    log.shrink(open_jobs={"1"})
    assert [b"line" in everything(log, job) for job in "123"] == [True, False, True]


def test_a_gap_gives_its_exact_size_to_a_late_reader_and_to_a_slow_one(monkeypatch):
    for name, size in (("HEAD_BYTES", 300), ("JOB_BYTES", 1000), ("PAGE_BYTES", 100)):
        monkeypatch.setattr(logs, name, size)
    log, slow, cursor = logs.Logs(), [], 0
    for number in range(400):
        push(log, "1", number, b"line %03d\n" % number)
        if number % 50 == 0:
            chunks, cursor = log.read("1", cursor)
            slow += chunks
    for read, start in ((slow, cursor), ([], 0)):
        while (page := log.read("1", start))[0]:
            read, start = read + page[0], page[1]
        assert sum(chunk.lost_bytes or len(chunk.data) for chunk in read) == 400 * 9
        assert all(b"--output" in chunk.data for chunk in read if chunk.lost_bytes)


def test_what_a_node_lost_is_a_gap_too():
    log, chunks = logs.Logs(), [LogChunk(data=b"a"), LogChunk(lost_bytes=7), LogChunk(data=b"b")]
    log.append("a", PushLogsRequest(job_id="1", chunks=chunks))
    assert [chunk.lost_bytes or chunk.data for chunk in log.read("1", 0)[0]] == [b"a", 7, b"b"]


def test_a_log_of_the_first_schema_goes_on(tmp_path):
    log = logs.Logs(restored(tmp_path, "logs"))
    push(log, "1", 0, b"again\n")
    assert everything(log, "1") == b"hello\nagain\n"


@pytest.fixture
def state(tmp_path):
    for name in ("muster", "logs"):
        restored(tmp_path, name).rename(tmp_path / f"{name}.db")
    with contextlib.closing(store.Store(tmp_path / store.FILE)) as database:
        database.save_setting("certificate", b"pem")
    return tmp_path


@pytest.mark.parametrize("name", [store.FILE, logs.FILE])
@pytest.mark.parametrize("size", [0, 100, 4096])
def test_a_database_that_was_cut_is_refused_and_left_as_it_is(state, name, size):
    os.truncate(state / name, size)
    with pytest.raises(store.StoreError, match=f"{name}.*backup"):
        state_folder.open_logs(state, state_folder.open_store(state))
    assert (state / name).stat().st_size == size


def test_logs_that_were_deleted_are_known_to_be_lost_and_a_deleted_cluster_is_refused(state):
    (state / logs.FILE).unlink()
    database = state_folder.open_store(state)
    assert b"the output was lost" in everything(state_folder.open_logs(state, database), "1")
    database.close()
    (state / store.FILE).unlink()
    with pytest.raises(store.StoreError, match="empty or missing"):
        state_folder.open_store(state)
