"""The other header encoding and the other port. Only Java's clients can choose them."""

import contextlib
from pathlib import Path

import pytest

from harness.client import JVM, Client
from harness.cluster import Cluster
from harness.messages import COMPRESSIBLE, Delivery, Message, numbered, unique
from harness.waiting import eventually

pytestmark = pytest.mark.parametrize("name", JVM)


def send_consume_and_look_up(cluster: Cluster, client: Client) -> None:
    topic, single, batch = cluster.topic(), Message(COMPRESSIBLE), numbered("batched", 3)
    receipt = client.send(topic, single)
    client.send(topic, *batch, how="send_batch")
    with client.subscribe(topic, unique("group"), tags=single.tag) as consumer:
        consumer.expect([single, *batch])
    found = eventually(
        lambda: client.call("find_by_unique_id", topic=topic, id=receipt["unique_id"])
    )
    assert Delivery.parse(found).message == single


def remote_ports(pid: int) -> set[int]:
    """The ports that a process is connected to."""
    process, files = Path(f"/proc/{pid}"), set()
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files.add(descriptor.readlink().name)
    tables = [table.read_text() for table in (process / "net").glob("tcp*")]
    sockets = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {int(row[2][-4:], 16) for row in sockets if f"socket:[{row[9]}]" in files}


def test_binary_headers_work_as_json_ones_do(cluster: Cluster, name: str) -> None:
    assert cluster.client(name).call("header_encoding") == "JSON"

    with cluster.start(name, "-Drocketmq.serialize.type=ROCKETMQ") as client:
        assert client.call("header_encoding") == "ROCKETMQ"
        send_consume_and_look_up(cluster, client)


def test_the_vip_port_is_served(cluster: Cluster, name: str) -> None:
    vip_port = int(cluster.broker.rpartition(":")[2]) - 2

    with cluster.start(name, "-Dcom.rocketmq.sendMessageWithVIPChannel=true") as client:
        send_consume_and_look_up(cluster, client)
        assert vip_port in remote_ports(client.pid)
