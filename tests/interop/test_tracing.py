"""Clients with tracing turned on record each message's way in the trace topic."""

from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from harness.client import FULL
from harness.cluster import Cluster
from harness.messages import Message, unique
from harness.waiting import PATIENTLY, becomes

TRACE_TOPIC = "RMQ_SYS_TRACE_TOPIC"


@pytest.fixture(scope="module")
def traced(cluster: Cluster) -> Iterator[dict[str, str]]:
    """Each client's message id. They send together, since Java 5 keeps traces for 5 seconds."""
    with ExitStack() as running:
        ids = {}
        for name in FULL:
            client, topic = cluster.client(name), cluster.topic()
            producer = running.enter_context(client.producer(unique("group"), tracing=True))
            ids[name] = producer.send(topic, Message("traced"))["unique_id"]
            running.enter_context(client.subscribe(topic, unique("group"), tracing=True))
        yield ids


@pytest.mark.parametrize("name", FULL)
def test_a_message_id_finds_the_traces_of_its_send_and_its_delivery(
    cluster: Cluster, traced: dict[str, str], name: str
) -> None:
    def steps() -> set[str]:
        # The lookup that `mqadmin queryMsgTraceById` makes.
        found = cluster.witness.call("find_by_key", topic=TRACE_TOPIC, key=traced[name])
        traces = [trace.split("\x01") for each in found for trace in each["body"].split("\x02")]
        return {fields[0] for fields in traces if traced[name] in fields}

    becomes(steps, {"Pub", "SubBefore", "SubAfter"}, PATIENTLY)
