"""A group's committed offsets outlive its consumers."""

from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from harness.client import CONSUMERS, Consumer
from harness.cluster import Cluster
from harness.messages import numbered, unique
from harness.waiting import PATIENTLY, becomes

OLD, NEW = numbered("old", 5), numbered("new", 4)


@pytest.fixture(scope="module")
def consumers(cluster: Cluster) -> Iterator[dict[tuple[str, str], Consumer]]:
    """Starts them all together, so that their commit timers run at the same time."""
    with ExitStack() as running:
        started = {}
        for name, style in CONSUMERS:
            topic = cluster.topic(queues=2)
            cluster.witness.spread(topic, OLD, queues=2)
            consumer = cluster.client(name).subscribe(topic, unique("group"), style)
            started[name, style] = running.enter_context(consumer)
        yield started


@pytest.mark.parametrize(("name", "style"), CONSUMERS)
def test_a_restarted_consumer_resumes_where_its_group_left_off(
    cluster: Cluster, consumers: dict[tuple[str, str], Consumer], name: str, style: str
) -> None:
    first = consumers[name, style]
    topic, group = first.topic, first.group
    first.expect(OLD)
    becomes(lambda: cluster.witness.call("committed", topic=topic, group=group), [3, 2], PATIENTLY)
    first.stop()

    cluster.witness.spread(topic, NEW, queues=2)

    with first.client.subscribe(topic, group, style) as second:
        second.expect(NEW)
