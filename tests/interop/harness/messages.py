"""Messages as the tests send them, and as clients report them."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

PROPERTIES = {"city": "Zürich", "城市": '杭州 "西湖" = a,b;c'}
# Clients compress bodies of 4 KiB and more.
COMPRESSIBLE = "压缩 squeeze " * 2000


@dataclass(frozen=True, order=True)
class Message:
    """What must reach a consumer intact. No part of it is plain ASCII."""

    body: str
    tag: str = "已付"
    keys: str = "order-42 订单"
    properties: dict[str, str] = field(default_factory=PROPERTIES.copy)


@dataclass(frozen=True)
class Delivery:
    """A message that a client received or found, and where it was stored."""

    message: Message
    topic: str
    queue: int
    offset: int
    unique_id: str
    stored_at: int
    stored_size: int
    retries: int
    received_at: int = field(compare=False)
    # With those that clients and servers add.
    properties: dict[str, str] = field(compare=False)

    @classmethod
    def parse(cls, report: dict[str, Any]) -> Self:
        ours = {name: value for name, value in report["properties"].items() if name in PROPERTIES}
        message = Message(report["body"], report.get("tag", ""), report.get("keys", ""), ours)
        return cls(message, *(report[place.name] for place in fields(cls)[1:]))


def numbered(label: str, count: int) -> list[Message]:
    return [Message(f"{label} №{number:03} 🚀") for number in range(count)]


def contents(deliveries: Iterable[Delivery]) -> list[Message]:
    return [delivery.message for delivery in deliveries]


def bodies(deliveries: Iterable[Delivery]) -> list[str]:
    return [delivery.message.body for delivery in deliveries]


def unique(prefix: str) -> str:
    """A name for a topic or a group that no other test has."""
    return f"{prefix}-{uuid.uuid4().hex[:8]}"
