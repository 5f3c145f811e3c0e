"""The members of a group divide a topic's queues between them."""

from harness.client import Client, Consumer
from harness.cluster import Cluster
from harness.messages import numbered, unique
from harness.waiting import PROMPTLY, becomes, eventually

QUEUES = 4
LONG_POLL_SECONDS = 15


def queues_read_by(
    cluster: Cluster, *members: Consumer, seconds: float = PROMPTLY
) -> list[list[int]]:
    """Sends a message to every queue, and tells from which queues each member got one."""
    probes = numbered(unique("probe"), QUEUES)
    cluster.witness.spread(members[0].topic, probes, QUEUES)

    def arrivals() -> list[list[int]]:
        queues = [
            sorted(each.queue for each in member.received() if each.message in probes)
            for member in members
        ]
        assert {queue for share in queues for queue in share} == set(range(QUEUES))
        return sorted(queues)

    return eventually(arrivals, seconds)


def test_two_processes_share_the_queues_and_one_takes_over_when_the_other_is_killed(
    cluster: Cluster, client: Client
) -> None:
    topic, group, backlog = cluster.topic(QUEUES), unique("group"), numbered("backlog", QUEUES)
    cluster.witness.spread(topic, backlog, QUEUES)

    with cluster.start(client.name) as other, client.subscribe(topic, group) as survivor:
        survivor.expect(backlog)
        victim = other.subscribe(topic, group)
        becomes(lambda: queues_read_by(cluster, survivor, victim), [[0, 1], [2, 3]])

        other.kill()

        # If Python gets the retry queue back, it first waits out its old poll of it.
        seconds = PROMPTLY + (LONG_POLL_SECONDS if client.name == "python" else 0)
        assert queues_read_by(cluster, survivor, seconds=seconds) == [[0, 1, 2, 3]]
