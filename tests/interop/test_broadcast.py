"""Every member of a broadcast group gets every message."""

from harness.cluster import Cluster
from harness.messages import Message, contents, numbered, unique
from harness.waiting import becomes, eventually

QUEUES = 2
PROBE = Message("probe")


def test_each_member_gets_the_messages_of_every_queue(cluster: Cluster, name: str) -> None:
    topic, group, messages = cluster.topic(QUEUES), unique("group"), numbered("to all", 4)

    with cluster.members(name) as subscribe:
        one, other = subscribe(topic, group, "broadcast"), subscribe(topic, group, "broadcast")

        # They keep their own offsets, and start at the end of each queue when they get to it.
        def both_have_started() -> None:
            cluster.witness.spread(topic, [PROBE] * QUEUES, QUEUES)
            for member in (one, other):
                assert len({each.queue for each in member.received()}) == QUEUES

        def news() -> list[list[Message]]:
            inboxes = [contents(member.received()) for member in (one, other)]
            return [sorted(each for each in inbox if each != PROBE) for inbox in inboxes]

        eventually(both_have_started)
        cluster.witness.spread(topic, messages, QUEUES)

        becomes(news, [messages, messages])
