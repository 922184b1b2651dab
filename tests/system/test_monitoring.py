"""The alert rules, the metrics that they read, and gRPC's health and reflection."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from harness import wait_for
from muster_coordinator.storage.store import FILE, Store
from muster_proto.rpc.channels import CHANNEL_OPTIONS, grpc

pytestmark = pytest.mark.system

REPOSITORY = Path(__file__).parents[2]
ALERTS = REPOSITORY / "deploy/prometheus/alerts.yml"


@contextlib.contextmanager
def daemon(muster, *arguments):
    started = muster.start(*arguments)
    try:
        yield started
    finally:
        started.process.terminate()
        started.result()


@contextlib.contextmanager
def coordinator(muster, *options):
    """Gives its address."""
    own = "--state-dir", "coordinator", "--listen", "127.0.0.1:0"
    with daemon(muster, "coordinator", *own, *options) as started:
        yield wait_for(lambda: re.search(r"listening on (\S+),", started.err), "a port")[1]


def test_promtool_accepts_the_rules():
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)


def test_a_silent_node_raises_an_alert_unless_it_is_drained(tmp_path):
    series = [
        {"series": f'{name}{{node="{node}"}}', "values": f"{value}+0x10"}
        for node, values in {"well": (1, 0), "silent": (0, 0), "drained": (0, 1)}.items()
        for name, value in zip(("muster_node_up", "muster_node_drained"), values, strict=True)
    ]
    firing = 'ALERTS{alertname="MusterNodeDown", alertstate="firing"}'
    expected = {
        "expr": f"count by (node) ({firing})",
        "eval_time": "8m",
        "exp_samples": [{"labels": '{node="silent"}', "value": 1}],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [expected]}
    path = tmp_path / "case.yml"
    path.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    subprocess.run(["promtool", "test", "rules", path], check=True)


def test_the_rules_and_the_guide_name_metrics_that_are_served(muster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{address}/metrics"
        ) as answer:
            text = answer.read().decode()
        return "muster_gpus{" in text and text

    with coordinator(muster, "--metrics", address):
        token = muster("token", "join", "--state-dir", "coordinator").out.strip()
        node = "--state-dir", "worker", "--join", token, "--simulate", muster.machine(1)
        with daemon(muster, "worker", *node):
            text = wait_for(scrape, "a node's metrics")

    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        for name, labels in re.findall(r"(muster_\w+)(?:\{(.*?)\})?", rule["expr"]):
            wanted = set(re.findall(r'(\w+)="(.*?)"', labels))
            assert any(s.name == name and wanted <= set(s.labels.items()) for s in samples), rule
    guide = (REPOSITORY / "docs/administering.md").read_text()
    assert set(re.findall(r"`(muster_\w+)`", guide)) == set(re.findall(r"TYPE (muster_\w+)", text))


def test_health_and_reflection_need_only_the_certificate(muster):
    with coordinator(muster) as address:
        with contextlib.closing(Store(muster.folder / "coordinator" / FILE)) as store:
            trust = grpc.ssl_channel_credentials(store.setting("certificate"))
        options = (*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", "muster-coordinator"))
        with grpc.secure_channel(address, trust, options) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            reflection = ProtoReflectionDescriptorDatabase(channel)
            assert health.status == health_pb2.HealthCheckResponse.SERVING
            assert {"muster.v1.Jobs", "muster.v1.Nodes"} <= set(reflection.get_services())
            assert reflection.FindFileContainingSymbol("muster.v1.Jobs").service
