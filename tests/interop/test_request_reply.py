"""A consumer's reply finds the producer that asked."""

import pytest

from harness.client import JAVA, Client
from harness.cluster import Cluster
from harness.messages import Message, numbered, unique
from harness.waiting import PATIENTLY, eventually


def ask(client: Client, topic: str, question: Message) -> object:
    if client.name == "go":
        # Java sends a heartbeat before its first request. Go gets no reply until its next is due.
        return eventually(lambda: client.send(topic, question, how="request"), PATIENTLY)
    return client.send(topic, question, how="request")


# Spring's client, 5.3.2, stops waiting for the reply as soon as its request is acknowledged.
@pytest.mark.parametrize("name", [*JAVA, "go"])
def test_each_request_gets_its_own_reply(cluster: Cluster, client: Client) -> None:
    topic, questions = cluster.topic(), numbered("question", 3)

    with client.subscribe(topic, unique("group"), "reply"):
        replies = [ask(client, topic, question) for question in questions]

    assert replies == [f"re: {question.body}" for question in questions]


@pytest.mark.parametrize(
    ("name", "replier"), [("java5", "go"), ("java5", "spring"), ("go", "java4")]
)
def test_a_reply_comes_from_another_kind_of_client(
    cluster: Cluster, client: Client, replier: str
) -> None:
    topic = cluster.topic()

    with cluster.client(replier).subscribe(topic, unique("group"), "reply"):
        assert ask(client, topic, Message("你好?")) == "re: 你好?"
