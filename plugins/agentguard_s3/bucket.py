"""The objects under one prefix of a bucket: each request bounded in time, and each failure a ``StoreError``."""

import asyncio
import os
import random
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore.exceptions import ClientError, HTTPClientError, SSLError
from botocore.exceptions import ConnectionError as NoConnection

from agentguard.stores import Address, StoreError

CONNECTIONS = 32
_LAYOUT_VERSION = 1
_SLOWEST_BYTES_A_SECOND = 256 << 10
_PASSING = (408, 429, 500, 502, 503, 504)
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


@dataclass(frozen=True, slots=True)
class Location:
    url: str
    bucket: str
    root: str
    endpoint_url: str | None
    region: str | None
    timeout: float

    @classmethod
    def parse(cls, url: str) -> "Location":
        address = Address.parse(url, options=("endpoint_url", "region", "timeout"))
        endpoint = address.options.get("endpoint_url")
        # botocore writes the key id and the endpoint to its debug log.
        if address.username or address.password or "@" in (endpoint or ""):
            raise ValueError("store must not hold S3 credentials: use AWS_ACCESS_KEY_ID, a profile or a role")
        if not address.host or address.port is not None:
            raise ValueError("store must name a bucket, as in s3://bucket/prefix?endpoint_url=http://host:port")
        if endpoint is not None and not re.match(r"https?://.", endpoint):
            raise ValueError("the store option endpoint_url must start with http:// or https://")
        root = f"{address.path}/v{_LAYOUT_VERSION}/".lstrip("/")
        shown = address.public_url("endpoint_url", "region")
        return cls(shown, address.host, root, endpoint, address.options.get("region"), address.seconds("timeout", 30))


def _send_body_at_once(request: Any, **_: Any) -> None:
    """botocore asks permission before each upload, which costs a round trip."""
    del request.headers["Expect"]


async def _through_outage(request: Callable[..., Awaitable[Any]], **parameters: object) -> Any:
    """Keep asking a server that is away or overloaded, until the caller's time limit cancels this."""
    pause = 0.02
    while True:
        try:
            return await request(**parameters)
        except ClientError as error:
            if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") not in _PASSING:
                raise
        except SSLError:
            raise
        except (NoConnection, HTTPClientError):
            pass
        await asyncio.sleep(random.uniform(pause / 2, pause))
        pause = min(2 * pause, 1.0)


class Bucket:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self._resources = AsyncExitStack()
        self._skew = 0.0

    def now(self) -> float:
        """Unix time, which follows the server's clock when this machine's is plainly off."""
        return time.time() + self._skew

    async def get(self, key: str) -> tuple[bytes, str] | None:
        """Return an object and its ETag."""
        answer = await self._request("get_object", ("NoSuchKey",), Key=self.location.root + key)
        return answer and (answer["Body"], answer["ETag"])

    async def put(self, key: str, data: bytes, **condition: str) -> str | None:
        """Return the new ETag, or ``None`` if ``IfMatch`` or ``IfNoneMatch`` did not hold."""
        refusals = _LOST_RACE if condition else ()
        answer = await self._request("put_object", refusals, Key=self.location.root + key, Body=data, **condition)
        return answer and str(answer["ETag"])

    async def put_once(self, key: str, data: bytes) -> bool:
        """Create an object unless there is one, even if the request has to be sent twice."""
        mark = {"writer": os.urandom(12).hex()}
        key = self.location.root + key
        if await self._request("put_object", _LOST_RACE, Key=key, Body=data, Metadata=mark, IfNoneMatch="*"):
            return True
        found = await self._request("head_object", ("404",), Key=key)
        return bool(found and found["Metadata"] == mark)

    async def delete_if(self, key: str, etag: str) -> bool:
        return bool(await self._request("delete_object", _LOST_RACE, Key=self.location.root + key, IfMatch=etag))

    async def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), 1000):
            objects = [{"Key": self.location.root + key} for key in keys[start : start + 1000]]
            answer = await self._request("delete_objects", (), Delete={"Objects": objects, "Quiet": True})
            if errors := answer.get("Errors"):
                raise StoreError(f"cannot delete from the store {self.location.url}: {errors[0].get('Code')}")

    async def modified(self, prefix: str) -> dict[str, float]:
        """When each object whose key starts with ``prefix`` was last written."""
        root = self.location.root
        found: dict[str, float] = {}
        page: dict[str, str] = {}
        while True:
            answer = await self._request("list_objects_v2", (), Prefix=root + prefix, **page)
            for item in answer.get("Contents", ()):
                found[item["Key"].removeprefix(root)] = item["LastModified"].timestamp()
            if not answer.get("IsTruncated"):
                return found
            page = {"ContinuationToken": answer["NextContinuationToken"]}

    async def close(self) -> None:
        await self._resources.aclose()

    async def _request(self, operation: str, refusals: tuple[str, ...], **parameters: Any) -> Any:
        """Return the answer, or ``None`` if its error code is one of ``refusals``."""
        allowed = self.location.timeout + len(parameters.get("Body", b"")) / _SLOWEST_BYTES_A_SECOND
        try:
            client = self._client or await self._connect()
            sent = time.time()
            async with asyncio.timeout(allowed) as limit:
                answer = await _through_outage(getattr(client, operation), Bucket=self.location.bucket, **parameters)
                self._compare_clocks(answer, sent)
                if "Body" in answer:
                    limit.reschedule((limit.when() or 0) + answer["ContentLength"] / _SLOWEST_BYTES_A_SECOND)
                    async with answer["Body"] as body:
                        answer["Body"] = await body.read()
                return answer
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in refusals:
                self._compare_clocks(error.response, sent)
                return None
            problem = str(error)
        except TimeoutError:
            problem = f"no answer within {allowed:.3g} s"
        except Exception as error:  # botocore lets the errors of aiohttp and of its parsers through.
            problem = f"{type(error).__name__}: {error}"
        # Raised out here so that the client's error, which holds the signed request, is not chained to it.
        raise StoreError(f"cannot use the store {self.location.url}: {problem}")

    async def _connect(self) -> Any:
        location = self.location
        config = AioConfig(
            connect_timeout=location.timeout / 3,
            read_timeout=location.timeout / 2,
            retries={"mode": "standard", "total_max_attempts": 1},
            # Twice a call's share, so that a long read leaves connections for renewals.
            max_pool_connections=2 * CONNECTIONS,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        async with asyncio.timeout(location.timeout), self._connecting:
            if self._client is None:
                opening = get_session().create_client(
                    "s3", endpoint_url=location.endpoint_url, region_name=location.region, config=config
                )
                self._client = await self._resources.enter_async_context(opening)
                self._client.meta.events.register("before-sign.s3.PutObject", _send_body_at_once)
        return self._client

    def _compare_clocks(self, answer: Any, sent: float) -> None:
        date = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        if date:
            # The header is in whole seconds, and dates from some moment between request and answer.
            theirs, received = parsedate_to_datetime(date).timestamp() + 0.5, time.time()
            self._skew = 0.0 if sent - 1.5 <= theirs <= received + 1.5 else theirs - received
