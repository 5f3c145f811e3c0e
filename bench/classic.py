"""Requests of the classic protocol, one at a time, with JSON headers."""

import json
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

ANSWER_SECONDS = 60
ROUTE = 105
_IS_REPLY = 1


@dataclass(frozen=True)
class Reply:
    code: int
    remark: str
    fields: dict[str, str]
    body: bytes


class Link:
    """A connection. After an `OSError`, which a timeout is too, it is of no further use."""

    def __init__(self, address: str, seconds: float = ANSWER_SECONDS) -> None:
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host, int(port)), seconds)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def call(self, code: int, fields: Mapping[str, object], body: bytes = b"") -> Reply:
        texts = {key: text(value) for key, value in fields.items()}
        request = json.dumps({"code": code, "language": "OTHER", "extFields": texts}).encode()
        lengths = struct.pack(">II", 4 + len(request) + len(body), len(request))
        self._socket.sendall(lengths + request + body)
        while True:
            length, header_length = struct.unpack(">II", self._read(8))
            header = json.loads(self._read(header_length))
            body = self._read(length - 4 - header_length)
            # Anything else is the broker's own request, such as the check of a transaction.
            if header["flag"] & _IS_REPLY:
                remark, found = header.get("remark") or "", header.get("extFields") or {}
                return Reply(header["code"], remark, found, body)

    def _read(self, count: int) -> bytes:
        if len(data := self._input.read(count)) < count:
            raise ConnectionError("the server closed the connection")
        return data


def call(
    address: str,
    code: int,
    fields: Mapping[str, object],
    body: bytes = b"",
    seconds: float = ANSWER_SECONDS,
) -> Reply:
    """One request, on a connection of its own."""
    with Link(address, seconds) as link:
        return link.call(code, fields, body)


def text(value: object) -> str:
    """As Java writes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)
