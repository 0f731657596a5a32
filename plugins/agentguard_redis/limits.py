"""Shared pools' records on Redis."""

from collections.abc import Generator

from agentguard.stores import LimitRecord
from agentguard_redis.server import Server

_READ = "return {redis.call('GET', KEYS[1]) or '', unpack(redis.call('TIME'))}"
_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
if ARGV[3] == '1' then redis.pcall('PUBLISH', KEYS[1], '') end
return 1
"""


class RedisLimits:
    def __init__(self, server: Server) -> None:
        self._server = server

    def _key(self, name: str) -> str:
        return f"{self._server.prefix}:v1:limit:{name}"

    def read(self, name: str) -> LimitRecord:
        data, seconds, microseconds = self._server.run(_READ, [self._key(name)])
        return LimitRecord(data or None, int(seconds) + int(microseconds) / 1e6)

    def swap(self, name: str, old: bytes | None, new: bytes, *, announce: bool) -> bool:
        return bool(self._server.run(_SWAP, [self._key(name)], [old or b"", new, int(announce)]))

    def watch(self, name: str) -> Generator[bool, None, None]:
        with self._server.call(lambda client: client.pubsub()) as channel:
            self._server.call(lambda _: channel.subscribe(self._key(name)))
            while True:  # The first message says that the subscription has begun.
                yield self._server.call(lambda _: channel.get_message(timeout=1.0)) is not None
