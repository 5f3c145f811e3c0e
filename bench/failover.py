"""Changes a set's master under load, and times the change as a client sees it."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterator

from classic import call
from load import Load, Round
from replica_set import CHANGE_SECONDS, Replica
from rocketmq_set import RocketMQSet
from servers import BrokerSet

IN_FLIGHT = 16
TOPIC = "failover"
MAX_OFFSET, READ_TOPIC = 30, 351
# The timeout is that of a Java producer.
LOAD = f"failover --topic {TOPIC} --in-flight {IN_FLIGHT} --timeout 3s --wait {CHANGE_SECONDS}s"

Fault = Callable[[BrokerSet, Replica], contextlib.AbstractContextManager[None]]
"""Is done to the master on entry, and mended on exit."""


@contextlib.contextmanager
def kill(_: BrokerSet, master: Replica) -> Iterator[None]:
    master.kill()
    try:
        yield
    finally:
        master.start()


@contextlib.contextmanager
def freeze(_: BrokerSet, master: Replica) -> Iterator[None]:
    os.kill(master.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(master.pid, signal.SIGCONT)


@contextlib.contextmanager
def hand_over(brokers: BrokerSet, _: Replica) -> Iterator[None]:
    brokers.hand_over()
    yield


def measure(load: Load, brokers: BrokerSet, fault: Fault) -> Round:
    if isinstance(brokers, RocketMQSet):
        brokers.mend()
    brokers.wait_until_whole()
    load.run(f"first-send --topic {TOPIC} --timeout {CHANGE_SECONDS}s")
    # RocketMQ copies topics apart from its log, every few seconds.
    brokers.wait_for("the topic on every broker", lambda _: all(map(_has_topic, brokers.brokers)))
    master = brokers.master()
    idle = _end_of_queue(master)
    with load.running(LOAD) as generator:
        brokers.wait_for("the load to begin", lambda _: _end_of_queue(master) > idle)
        # At no fixed phase of the heartbeats.
        time.sleep(random.uniform(1, 2))
        began = time.time()
        with fault(brokers, master):
            try:
                output, errors = generator.communicate(timeout=2 * CHANGE_SECONDS)
            except subprocess.TimeoutExpired as error:
                raise RuntimeError(str(error)) from None
    if not output:
        raise RuntimeError(f"`apogee bench {LOAD}` failed: {errors.strip()}")
    report = json.loads(output)
    sent, change = report["sent"], report["failover"]
    if change["unix_time"] < began:
        raise RuntimeError(f"The master changed before anything was done to it: {change}")
    figures = {
        "resumed_ms": (change["unix_time"] - began) * 1e3,
        "pause_ms": change["longest_pause"] * 1e3,
        "lost": change["lost"],
        "failed": sent["failed"],
        "messages": sent["messages"],
    }
    return Round(figures, report)


def _has_topic(broker: Replica) -> bool:
    return call(broker.address, READ_TOPIC, {"topic": TOPIC}).code == 0


def _end_of_queue(broker: Replica) -> int:
    reply = call(broker.address, MAX_OFFSET, {"topic": TOPIC, "queueId": 0})
    return int(reply.fields.get("offset", 0))
