"""Apache RocketMQ in controller mode, on loopback: a set of three brokers, and one nameserver.

The controller runs inside the nameserver as a Raft group of one, which spares it two JVMs and the
round trips of a majority.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from classic import ROUTE, call
from replica_set import REPLICAS, SET, ReplicaSet, Roles
from rocketmq import CLUSTER, LOOPBACK, Jvm, free_ports

ELECT_MASTER = 1002
SYNC_STATE = 1006
# A broker asks for its role, and a master reports its slaves, every five seconds.
REJOIN_SECONDS = 12


class RocketMQSet(ReplicaSet[Jvm]):
    """`heap` and `settings` are each broker's."""

    def __init__(self, directory: Path, heap: str, settings: Mapping[str, object]) -> None:
        # A broker also takes the port two below its own and the one above.
        ports = free_ports(2 + 4 * REPLICAS)
        self._controller = f"{LOOPBACK}:{ports[1]}"
        controller = {
            "enableControllerInNamesrv": True,
            "controllerDLegerGroup": "controller",
            "controllerDLegerPeers": f"n0-{self._controller}",
            "controllerDLegerSelfId": "n0",
            "controllerStorePath": directory / "controller",
        }
        nameserver = Jvm.nameserver(directory, ports[0], controller)
        settings = {"enableControllerMode": True, "controllerAddr": self._controller, **settings}
        self.nameservers = [nameserver]
        self.brokers = [
            Jvm.broker(directory / f"broker-{number}", port, nameserver.address, heap, settings)
            for number, port in enumerate(ports[4::4])
        ]

    def start(self) -> None:
        self.nameservers[0].start()
        for broker in self.brokers:
            broker.launch()
        for broker in self.brokers:
            broker.wait_until_ready()

    def roles(self) -> Roles:
        state = self._state()
        # Its brokers learn of their roles later than the controller, and then tell the nameserver.
        route = call(self.nameserver, ROUTE, {"topic": CLUSTER}).body.decode()
        master = state.get("masterAddress")
        is_routed = any(f'{key}:"{master}"' in route for key in ("{0", '{"0"'))
        in_sync = (each for each in state.get("inSyncReplicas", []) if each["alive"])
        addresses = frozenset(each["brokerAddress"] for each in in_sync)
        return Roles(state.get("masterEpoch", 0), master if is_routed else None, addresses)

    def hand_over(self) -> None:
        """As `mqadmin electMaster` does."""
        state = self._state()
        ids = {each["brokerId"] for each in state["inSyncReplicas"]} - {state["masterBrokerId"]}
        order = {"clusterName": CLUSTER, "brokerName": SET, "brokerId": min(ids)}
        reply = call(self._controller, ELECT_MASTER, order | {"designateElect": True})
        if reply.code:
            raise RuntimeError(f"RocketMQ refused to elect another master: {reply.remark}")

    def mend(self) -> None:
        """Restarts a slave that stays out of sync: it can go on copying a former master."""
        try:
            self.wait_until_whole(REJOIN_SECONDS)
        except RuntimeError:
            in_sync = self.roles().in_sync
            for broker in self.slaves():
                if broker.address not in in_sync:
                    broker.kill()
                    broker.start()

    def _state(self) -> dict[str, Any]:
        reply = call(self._controller, SYNC_STATE, {}, json.dumps([SET]).encode())
        return json.loads(reply.body)["replicasInfoTable"].get(SET, {}) if reply.body else {}
