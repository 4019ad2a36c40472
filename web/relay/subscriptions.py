"""The process's one pub/sub connection, fanned out to the cursors of each job."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gevent
from gevent.queue import Empty, Queue
from pydantic_core import from_json
from redis import RedisError

from tokenspool.tasks.jobs.events import load_entry
from tokenspool.tasks.pacing import pace
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.relay.cursor import Cursor
from tokenspool.web.relay.ends import CHANNEL as ENDS
from tokenspool.web.relay.ends import Ends

log = logging.getLogger(__name__)

# Well within the connection's timeout, so that silence means a dead line.
PING_EVERY = 0.5
MAX_MESSAGES_PER_TURN = 512


class Subscriptions:
    def __init__(self, redis: RedisClient, ends: Ends):
        self._redis, self._ends = redis, ends
        self.cursors: dict[str, set[Cursor]] = {}  # by channel
        self._commands: Queue[tuple[str, ...]] | None = None
        self.broke_at: float | None = None
        self._is_down = False
        self.has_missed_ends = False

    @contextmanager
    def serving(self, cursors: list[Cursor]) -> Iterator[None]:
        for cursor in cursors:
            if cursor.channel not in self.cursors:
                self._send("SUBSCRIBE", cursor.channel)
            self.cursors.setdefault(cursor.channel, set()).add(cursor)
        try:
            yield
        finally:
            for cursor in cursors:
                self.cursors[cursor.channel].remove(cursor)
                if not self.cursors[cursor.channel]:
                    del self.cursors[cursor.channel]
                    self._send("UNSUBSCRIBE", cursor.channel)

    def run(self) -> None:
        while True:
            try:
                self._listen()
            except (RedisError, OSError) as error:
                if not self._is_down:
                    log.warning("Streams poll, as the pub/sub connection is down: %s", error)
                self._is_down = True
            except Exception:
                log.exception("The pub/sub connection failed")
            self.broke_at, self.has_missed_ends = time.monotonic(), True
            gevent.sleep(0.2)

    def _send(self, command: str, channel: str) -> None:
        if self._commands is not None:
            self._commands.put((command, channel))

    def _listen(self) -> None:
        connection = self._redis.pool.get_connection()
        self._commands = Queue()
        for channel in (ENDS, *self.cursors):
            self._send("SUBSCRIBE", channel)
        sender = gevent.spawn(_keep_sending, connection, self._commands, gevent.getcurrent())
        try:
            while True:
                # Under a flood the socket never blocks, and the readers must still get their turn.
                for _ in range(MAX_MESSAGES_PER_TURN):
                    self._dispatch(connection.read_response())
                    pace()  # One message may hold thousands of tokens.
                gevent.sleep(0)
        finally:
            self._commands = None
            sender.kill(block=False)
            connection.disconnect()
            self._redis.pool.release(connection)

    def _dispatch(self, reply: Any) -> None:
        self._is_down = False
        if reply[0] not in ("message", "subscribe"):
            return
        if reply[1] == ENDS:
            self.has_missed_ends |= reply[0] == "subscribe"
            self._ends.receive(reply[2].split() if reply[0] == "message" else [])
        if not (cursors := self.cursors.get(reply[1])):
            return
        number, _, stored = reply[2].partition(" ") if reply[0] == "message" else ("0", "", "")
        if number == "0":
            # The job's status changed, or events may have passed before the subscription held.
            for cursor in cursors:
                cursor.read_again()
        else:
            events = load_entry(int(number), from_json(stored))
            for cursor in cursors:
                cursor.receive(events)


def _keep_sending(connection: Any, commands: "Queue[tuple[str, ...]]", listener: Any) -> None:
    """Send the queued commands, or a PING when there are none.

    One greenlet writes, since two may not wait on one socket.
    """
    try:
        while True:
            try:
                batch = [commands.get(timeout=PING_EVERY)]
            except Empty:
                batch = [("PING",)]
            batch += [commands.get() for _ in range(commands.qsize())]
            connection.send_packed_command(connection.pack_commands(batch))
    except (RedisError, OSError) as error:
        gevent.kill(listener, error)
