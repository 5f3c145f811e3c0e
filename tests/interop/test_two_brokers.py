"""A nameserver of its own routes one topic to two brokers."""

from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from harness.client import Client
from harness.cluster import Cluster
from harness.messages import numbered, unique
from harness.servers import ANY_PORT, apogee

pytestmark = pytest.mark.apogee_only

BROKERS = ["broker-a", "broker-b"]


@pytest.fixture(scope="module")
def addresses(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, str]]:
    with ExitStack() as running:

        def start(command: str, *arguments: str) -> str:
            directory = tmp_path_factory.mktemp(command)
            process = apogee(command, directory, "--listen", ANY_PORT, *arguments)
            return str(running.enter_context(process).read()[command][0])

        nameserver = start("nameserver")
        brokers = {b: start("broker", "--name", b, "--nameserver", nameserver) for b in BROKERS}
        yield {"nameserver": nameserver, **brokers}


@pytest.fixture(scope="module")
def cluster(
    addresses: dict[str, str], tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Cluster]:
    directory = tmp_path_factory.mktemp("clients")
    with Cluster(addresses["nameserver"], addresses["broker-a"], directory) as cluster:
        yield cluster


def test_a_topic_on_two_brokers_is_written_to_and_read_from_both(
    addresses: dict[str, str], cluster: Cluster, client: Client
) -> None:
    topic, messages = unique("spread"), numbered("spread", 8)
    for broker in BROKERS:
        cluster.witness.call("put_topic", address=addresses[broker], topic=topic, queues=2)
    assert cluster.witness.call("queue_count", topic=topic) == 4

    for message in messages:
        client.send(topic, message)

    queues = [{"broker": broker, "queue": queue} for broker in BROKERS for queue in (0, 1)]
    bounds = [cluster.witness.call("bounds", topic=topic, **queue) for queue in queues]
    assert bounds == [[0, 2]] * 4
    with client.subscribe(topic, unique("group")) as consumer:
        consumer.expect(messages)
