"""What limits one namespace: the appends that its log's stream takes, and the steps that its routers do."""

import argparse
import itertools
import json
import re
import socket
import time
from urllib.parse import urlsplit

from broker import Broker
from meter import Meter
from nats import connect
from planbus_runs import TOOLS, PlanbusPeer, services

import common
import planbus
from common import Result, check
from planbus_bus.subjects import PARTITIONS

_RUNS_AT_ONCE, _SLICES = 512, 5
# A cluster can acknowledge a write, and refuse the next because it still counts the first as in flight.
_STILL_IN_FLIGHT = 10164
_ACK = re.compile(rb"MSG ack\.(\d+)\.(\d+)\.(\d+) 1 \d+\r\n(.*)\r\n")


async def namespace(nats: Broker, args: argparse.Namespace) -> Result:
    with services(nats.url, "router", "executor") as (router, _):
        async with planbus.connect(nats.url) as client:
            peer = PlanbusPeer(client, TOOLS[args.tool])
            check(await peer.chain(common.RUN_STEPS), common.RUN_STEPS)
            subject, records = await _only_log(nats)
            meter = Meter(nats, {"router": router.pid})
            steps = (await common.measure(peer, "throughput", args, meter))["steps"]
    step = meter.per_step(steps)
    appender = Appender(nats.url, subject, records)
    appender.append_for(args.seconds / _SLICES)
    start, first = time.perf_counter(), appender.stored
    with (load := Meter(nats, {})):
        rates = [appender.append_for(args.seconds / _SLICES) for _ in range(_SLICES)]
    seconds, appends = time.perf_counter() - start, appender.stored - first
    return common.median_of(rates, "appends/s") | {
        "record_bytes": round(sum(map(len, records)) / len(records)),
        "server_us": round(load.cpu["nats-server"] * 1e6 / appends),
        "generator_share": round(load.cpu["client"] / seconds, 2),
        "appends_per_step": step["by_stream"]["log"],
        "router_us": step["cpu_us"]["router"],
        "partitions": PARTITIONS,
    }


async def _only_log(nats: Broker) -> tuple[str, list[bytes]]:
    """The subject and the records of the one run that there has been."""
    name = next(each for each in nats.streams() if each.lower().endswith("_log"))
    async with await connect(nats.url.split(",")) as client:
        js = client.jetstream()
        last = (await js.stream_info(name)).state.last_seq
        stored = [await js.get_msg(name, seq) for seq in range(1, last + 1)]
    return stored[0].subject, [each.data for each in stored]


class Appender:
    """Appends a run's records under ever new subjects, each on condition of the one before, as routers do.

    It writes the protocol to a bare socket, so that it takes little of the CPU from the server.
    """

    def __init__(self, url: str, subject: str, records: list[bytes]) -> None:
        address = urlsplit(url.partition(",")[0])
        self._socket = socket.create_connection((address.hostname, address.port), timeout=30)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._prefix, self._records = subject.rpartition(".")[0].encode(), records
        self._runs, self._unread, self.stored = itertools.count(), b"", 0
        hello = b'CONNECT {"verbose":false,"headers":true}\r\nSUB ack.> 1\r\n'
        self._socket.sendall(
            hello + b"".join(self._append(next(self._runs), 0, 0) for _ in range(_RUNS_AT_ONCE))
        )

    def _append(self, run: int, index: int, after: int) -> bytes:
        if index == len(self._records):
            run, index, after = next(self._runs), 0, 0
        head = b"NATS/1.0\r\nNats-Expected-Last-Subject-Sequence: %d\r\n\r\n" % after
        body = head + self._records[index]
        subjects = b"%s.%016x ack.%d.%d.%d" % (self._prefix, run, run, index, after)
        return b"HPUB %s %d %d\r\n%s\r\n" % (subjects, len(head), len(body), body)

    def _answer(self, run: int, index: int, after: int, reply: Result) -> bytes:
        if error := reply.get("error"):
            check(error["err_code"], _STILL_IN_FLIGHT)
            return self._append(run, index, after)
        self.stored += 1
        return self._append(run, index + 1, reply["seq"])

    def append_for(self, seconds: float) -> float:
        """Returns the appends that were acknowledged each second."""
        start, first = time.perf_counter(), self.stored
        while time.perf_counter() - start < seconds:
            if not (received := self._socket.recv(1 << 20)):
                raise ConnectionError("the server closed the connection")
            self._unread += received
            out, end = [b"PONG\r\n"] if b"PING\r\n" in received else [], 0
            for ack in _ACK.finditer(self._unread):
                out.append(self._answer(int(ack[1]), int(ack[2]), int(ack[3]), json.loads(ack[4])))
                end = ack.end()
            self._unread = self._unread[end:]
            self._socket.sendall(b"".join(out))
        return (self.stored - first) / (time.perf_counter() - start)
