"""Resetting a group's offsets beats the commits of its running consumers."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from harness.client import ALL, Consumer
from harness.cluster import Cluster
from harness.messages import numbered, unique
from harness.waiting import PATIENTLY, becomes

BEFORE, AFTER = numbered("before", 2), numbered("after", 3)


@pytest.fixture(scope="module")
def rewound(cluster: Cluster) -> Iterator[dict[str, Consumer]]:
    """Resets them all together, since a client takes up to 45 seconds to obey."""
    topic = cluster.topic()
    cluster.witness.spread(topic, BEFORE)
    moment = cluster.stored(topic, 2)[-1].stored_at + 1
    becomes(lambda: time.time() * 1000 > moment + 1, True)
    cluster.witness.spread(topic, AFTER)

    with ExitStack() as running:
        consumers = {
            name: running.enter_context(cluster.client(name).subscribe(topic, unique("group")))
            for name in ALL
        }
        for name, consumer in consumers.items():
            consumer.expect(BEFORE + AFTER)
            admin = cluster.client("java4") if name == "java4" else cluster.witness
            assert admin.call("reset", topic=topic, group=consumer.group, time=moment) == [2]
        yield consumers


def test_a_live_consumer_reads_again_from_the_time_it_is_reset_to(
    rewound: dict[str, Consumer], name: str
) -> None:
    rewound[name].expect(BEFORE + AFTER + AFTER, PATIENTLY)
