"""Who may do what, against a real coordinator."""

import dataclasses
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from muster import BadInput, Client, Denied, Unreachable
from muster_analysis.report.events import describe
from muster_proto import service_pb2 as api
from muster_proto import service_pb2_grpc
from muster_proto.job_pb2 import PURPOSE_DOCTOR, JobSpec
from muster_proto.rpc.tokens import Token, find_route

SPEC = JobSpec(name="secret plan", command=[b"train.py"], python="/bin/python", workdir=b"/")


def channel_for(token):
    route = find_route(token)
    return grpc.secure_channel(route.target, route.credentials, route.options)


def code_of(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code()


def test_only_the_owner_and_administrators_read_or_control_a_job(lab):
    ann, bob = (Client(lab.make_token("user", name)) for name in ("ann", "bob"))
    boss = Client(lab.make_token("user", "boss", "--admin"))
    job = ann.submit_spec(SPEC)
    for attempt in (
        lambda: bob.status(job),
        lambda: list(bob.logs(job)),
        lambda: bob.stacks(job),
        lambda: bob.profile(job),
        lambda: bob.signal(job, 10),
        lambda: bob.cancel(job),
        lambda: ann.drain("any"),
    ):
        with pytest.raises(Denied):
            attempt()
    assert [(j.id, j.owner, j.name, j.command) for j in bob.jobs()] == [(job, "ann", "", "")]
    assert boss.status(job).job.name == ann.status(job).job.name == "secret plan"
    boss.cancel(job)
    assert [j.id for j in ann.jobs(ended=True, mine=True)] == [job]


def test_events_are_streamed_logged_and_kept_and_hide_others_findings(lab, muster):
    ann, bob = (Token.decode(lab.make_token("user", name), "user") for name in ("ann", "bob"))
    streams = [
        service_pb2_grpc.JobsStub(channel_for(t)).Events(api.EventsRequest()) for t in (ann, bob)
    ]
    assert [len(next(stream).events) for stream in streams] == [0, 0]
    client = Client(ann.encode())
    first = client.submit_spec(SPEC)
    second = JobSpec(after=[first])
    second.MergeFrom(SPEC)
    job = client.submit_spec(second)
    client.cancel(first)

    def story(stream):
        for event in (event for response in stream for event in response.events):
            if event.job_id == job:
                yield describe(event)
                if event.outcome:
                    return

    whole = ["submitted by ann", "found dependency-failed", "ended: cancelled (dependency-failed)"]
    assert list(story(streams[0])) == whole
    assert list(story(streams[1])) == ["submitted by ann", "ended: cancelled"]
    assert f"job {job}: {whole[-1]}" in lab.coordinator.err
    shown = lab("status", job, env={"MUSTER_TOKEN": ann.encode()}).out
    assert [line.split("  ")[-1] for line in shown.splitlines()[-4:]] == ["history", *whole]


def test_a_token_serves_only_its_own_kind_of_call_and_health_needs_none(lab):
    user, join = Token.decode(lab.token, "user"), Token.decode(lab.join_token, "join")
    nobody = channel_for(dataclasses.replace(user, secret="guess"))
    nodes = service_pb2_grpc.NodesStub(channel_for(user))
    for call in (
        lambda: service_pb2_grpc.JobsStub(nobody).List(api.ListRequest()),
        lambda: service_pb2_grpc.JobsStub(channel_for(join)).ListNodes(api.ListNodesRequest()),
        lambda: nodes.Join(api.JoinRequest(node="x", secret="s" * 40)),
        lambda: list(nodes.Sync(iter([api.SyncRequest(node="x")]))),
        lambda: nodes.PushLogs(api.PushLogsRequest()),
    ):
        assert code_of(call) == grpc.StatusCode.UNAUTHENTICATED
    plain = grpc.insecure_channel(user.addresses[0], [("grpc.enable_http_proxy", 0)])
    assert (
        code_of(lambda: service_pb2_grpc.JobsStub(plain).List(api.ListRequest()))
        == grpc.StatusCode.UNAVAILABLE
    )

    assert health_pb2_grpc.HealthStub(nobody).Check(health_pb2.HealthCheckRequest()).status == 1
    question = reflection_pb2.ServerReflectionRequest(list_services="")
    (answer,) = reflection_pb2_grpc.ServerReflectionStub(nobody).ServerReflectionInfo(
        iter([question])
    )
    assert "muster.v1.Jobs" in [service.name for service in answer.list_services_response.service]
    stored = b"".join(file.read_bytes() for file in lab.state.iterdir())
    assert user.secret.encode() not in stored and join.secret.encode() not in stored


def test_another_certificate_at_the_address_gets_no_secret(lab):
    other = dataclasses.replace(Token.decode(lab.token, "user"), fingerprint="0" * 64)
    with pytest.raises(Unreachable, match="not the token's"):
        Client(other.encode()).jobs()


def test_revoking_ends_a_users_streams_and_a_nodes_connection(lab, muster):
    token = lab.make_token("user", "ann")
    job = Client(token).submit_spec(JobSpec(command=[b"x"], python="/p", workdir=b"/", min_nodes=2))
    follower = Client(token).follow(job)
    next(follower)
    assert lab("token", "revoke", "user:ann", "--state-dir", lab.state).code == 0
    with pytest.raises(Denied):
        list(follower)

    lab.start_worker("a")
    twin = lab("worker", "--state-dir", "twin", "--name", "a", "--join", lab.join_token)
    assert twin.code == 6 and "joined already" in twin.err
    assert lab("token", "revoke", "node:a", "--state-dir", lab.state).code == 0
    assert lab.workers["a"].process.wait() == 6


def test_a_join_token_expires(lab, muster):
    token = muster.write("join", lab.make_token("join", "--expires", "0.001"))
    late = lab("worker", "--state-dir", "late", "--join-file", token)
    assert late.code == 6 and "expired" in late.err


def test_login_needs_no_token_on_the_coordinators_host_and_keeps_a_good_one(lab, muster):
    port = Token.decode(muster.env.pop("MUSTER_TOKEN"), "user").addresses[0].rpartition(":")[2]
    assert muster("nodes").code == 6
    assert muster("login", "--port", port).code == 0
    assert (muster.folder / "home/token").stat().st_mode & 0o777 == 0o600
    for bad, words in (
        (lab.token[:-9], "cut short"),
        (lab.join_token, "join token"),
        ("abc", "not a Muster"),
    ):
        refused = muster("login", bad)
        assert refused.code == 2 and words in refused.err
    assert muster("nodes").code == 0
    wrapped = f"\ufeff{lab.token[:50]}\r\n{lab.token[50:]}\n"
    assert muster("login", wrapped).code == 0
    assert muster("nodes").code == muster("logout").code == muster("logout").code == 0
    assert muster("nodes").code == 6


def test_a_retried_submission_makes_one_job_and_a_bad_one_makes_none(lab):
    jobs = service_pb2_grpc.JobsStub(channel_for(Token.decode(lab.token, "user")))
    request = api.SubmitRequest(spec=SPEC, request_key="once")
    assert jobs.Submit(request).job_id == jobs.Submit(request).job_id
    for change in (
        {"environment": [b"x" * (1 << 20)]},
        {"purpose": PURPOSE_DOCTOR},
        {"max_restarts": -1},
    ):
        bad = JobSpec(**change)
        bad.MergeFrom(SPEC)
        assert (
            code_of(lambda bad=bad: jobs.Submit(api.SubmitRequest(spec=bad)))
            == grpc.StatusCode.INVALID_ARGUMENT
        )
    with pytest.raises(BadInput, match="no job 99"):
        lab.client.status("99")
    assert len(lab.client.jobs()) == 1
    second = lab("coordinator", "--state-dir", lab.state, "--listen", "127.0.0.1:0")
    assert second.code == 2 and "another Muster daemon" in second.err


def test_a_proxy_in_the_environment_diverts_no_call(lab, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with channel_for(Token.decode(lab.token, "user")) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
