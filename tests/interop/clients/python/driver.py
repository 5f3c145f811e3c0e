"""Drives PyPI's `rocketmq`: answers each line of JSON on stdin with one on stdout."""

import functools
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from rocketmq import client, exceptions  # type: ignore[import-untyped]

NAMESERVER = os.environ["NAMESRV_ADDR"]
TIMEOUT_MILLIS = 20_000
# Above the broker's limit, so that it is the broker that refuses.
MAX_MESSAGE_BYTES = 12 << 20
# The library cannot list a message's properties, so it is asked for the ones the tests use.
PROPERTIES = sys.argv[1:]
REFUSAL = re.compile(r"error remark:(?P<remark>.*), error code:(?P<code>\d+)")
IDLE_HEARTBEAT = b"sendheartbeat brokeradd is empty"

Json = dict[str, Any]


class Driver:
    """Each public method is an operation."""

    def __init__(self) -> None:
        self._producer = client.Producer(
            "python-producer", timeout=TIMEOUT_MILLIS, max_message_size=MAX_MESSAGE_BYTES
        )
        self._producer.set_namesrv_addr(NAMESERVER)
        self._producer.start()
        # A send fails at once, and is tried on another queue, while a heartbeat opens a connection.
        # So the two that a start brings are let pass while no broker is known.
        deadline = time.monotonic() + TIMEOUT_MILLIS / 1000
        while log().count(IDLE_HEARTBEAT) < 2:
            if time.monotonic() > deadline:
                sys.exit(f"The library did not log {IDLE_HEARTBEAT!r} twice.")
            time.sleep(0.005)
        self._subscriptions: dict[str, tuple[Any, list[Json]]] = {}
        self._producers: dict[str, Any] = {}

    @functools.cached_property
    def _puller(self) -> Any:
        """Not before it is needed, since its heartbeats are signed as any producer's user."""
        puller = client.PullConsumer("python-puller")
        puller.set_namesrv_addr(NAMESERVER)
        puller.start()
        return puller

    def start_producer(self, request: Json) -> None:
        producer = client.Producer(request["group"], timeout=TIMEOUT_MILLIS)
        producer.set_namesrv_addr(NAMESERVER)
        log_in(producer, request)
        producer.start()
        self._producers[request["producer"]] = producer

    def send(self, request: Json) -> Json:
        producer = self._producers[request["producer"]] if "producer" in request else self._producer
        return receipt(producer.send_sync(*messages(request)))

    def send_batch(self, request: Json) -> Json:
        return receipt(self._producer.send_batch(messages(request)))

    def send_oneway(self, request: Json) -> None:
        self._producer.send_oneway(*messages(request))

    def send_by_key(self, request: Json) -> Json:
        return receipt(self._producer.send_orderly(*messages(request), int(request["key"])))

    def subscribe(self, request: Json) -> None:
        inbox: list[Json] = []

        def handle(message: Any) -> None:
            inbox.append(report := delivery(message))
            time.sleep(request["work_ms"] / 1000)
            attempts = sum(each["body"] == report["body"] for each in inbox)
            if attempts <= request["failures"].get(report["body"], 0):
                raise RuntimeError("told to fail")

        consumer = client.PushConsumer(request["group"], orderly=request["style"] == "orderly")
        if request["style"] == "broadcast":
            consumer.set_message_model(client.MessageModel.BROADCASTING)
        consumer.set_namesrv_addr(NAMESERVER)
        consumer.set_instance_name(request["member"])
        log_in(consumer, request)
        consumer.subscribe(request["topic"], handle, request["tags"])
        consumer.start()
        self._subscriptions[request["member"]] = consumer, inbox

    def received(self, request: Json) -> list[Json]:
        _, inbox = self._subscriptions[request["member"]]
        return list(inbox)

    def unsubscribe(self, request: Json) -> None:
        consumer, _ = self._subscriptions.pop(request["member"])
        consumer.shutdown()

    def pull(self, request: Json) -> Json:
        """Reads a topic of one queue to its end: the library can neither stop early nor wait."""
        queue = f"{request['topic'].encode()!r}@0"
        self._puller.offset_table[queue] = request["offset"]
        found = self._puller.pull(request["topic"], request["tags"], request["limit"])
        deliveries = [delivery(message) for message in found]
        return {"deliveries": deliveries, "next": self._puller.offset_table[queue]}


def log_in(unstarted: Any, request: Json) -> None:
    if "user" in request:
        unstarted.set_session_credentials(request["user"], request["password"], "LOCAL")


def messages(request: Json) -> list[Any]:
    built = []
    for fields in request["messages"]:
        message = client.Message(request["topic"])
        message.set_body(fields["body"])
        message.set_tags(fields["tag"])
        message.set_keys(fields["keys"])
        for name, value in fields["properties"].items():
            message.set_property(name, value)
        if "delay_level" in request:
            message.set_delay_time_level(request["delay_level"])
        if "timer" in request:
            message.set_property(request["timer"], str(request["time"]))
        built.append(message)
    return built


def receipt(result: Any) -> Json:
    if result.status != client.SendStatus.OK:
        raise exceptions.ProducerException(repr(result))
    return {"offset": result.offset, "unique_id": result.msg_id}


def delivery(message: Any) -> Json:
    properties = {name: message.get_property(name).decode() for name in PROPERTIES}
    return {
        "body": message.body.decode(),
        "tag": message.tags.decode(),
        "keys": message.keys.decode(),
        "properties": {name: value for name, value in properties.items() if value},
        "topic": message.topic,
        "queue": message.queue_id,
        "offset": message.queue_offset,
        "unique_id": message.id,
        "stored_at": message.store_timestamp,
        "stored_size": message.store_size,
        "retries": message.reconsume_times,
        "received_at": time.time_ns() // 1_000_000,
    }


def log() -> bytes:
    return b"".join(file.read_bytes() for file in Path.home().glob("logs/rocketmq-cpp/*.log*"))


def answer(driver: Driver, request: Json) -> Json:
    logged = len(log()) if request["op"].startswith("send") else None
    try:
        return {"result": getattr(driver, request["op"])(request)}
    except exceptions.RocketMQException as error:
        # The library reports any refused send as a missing route. Only its log has the reason.
        if logged and (refusal := REFUSAL.search(log()[logged:].decode(errors="replace"))):
            return {"error": refusal["remark"], "code": int(refusal["code"])}
        return {"error": str(error)}


def main() -> None:
    # The C++ library prints to stdout, which must carry only answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    driver = Driver()
    for line in sys.stdin:
        print(json.dumps(answer(driver, json.loads(line))), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
