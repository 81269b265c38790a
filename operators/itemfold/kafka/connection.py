"""How to reach a cluster, and what to tell a user who cannot."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.helpers import create_ssl_context

from itemfold.errors import ItemfoldError

CONNECT_SECONDS = 15
CLOSE_SECONDS = 5


@dataclass(frozen=True)
class Connection:
    """A cluster, the credentials for it, and the prefix of one deployment's topics."""

    bootstrap_servers: str = "127.0.0.1:9092"
    prefix: str = "itemfold"
    security_protocol: str = "PLAINTEXT"
    ssl_ca_file: Path | None = None
    ssl_cert_file: Path | None = None
    ssl_key_file: Path | None = None
    ssl_key_password: str | None = field(default=None, repr=False)
    sasl_mechanism: str = "PLAIN"
    sasl_username: str | None = None
    sasl_password: str | None = field(default=None, repr=False)
    oauth_token: Callable[[], str] | None = field(default=None, repr=False)
    """Returns a current OAUTHBEARER token. Called in a thread, for each new broker connection."""

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def client_options(self) -> dict[str, Any]:
        """The arguments that aiokafka's consumer, producer and admin client have in common."""
        return {
            "bootstrap_servers": self.bootstrap_servers.split(","),
            "client_id": "itemfold",
            "security_protocol": self.security_protocol,
            "ssl_context": self._ssl_context,
            "sasl_mechanism": self.sasl_mechanism,
            "sasl_plain_username": self.sasl_username,
            "sasl_plain_password": self.sasl_password,
            "sasl_oauth_token_provider": self.oauth_token and _TokenProvider(self.oauth_token),
        }

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext | None:
        if not self.security_protocol.endswith("SSL"):
            return None
        try:
            context: ssl.SSLContext = create_ssl_context(
                cafile=self.ssl_ca_file,
                certfile=self.ssl_cert_file,
                keyfile=self.ssl_key_file,
                # Without a password OpenSSL would prompt on the terminal.
                password=self.ssl_key_password or "",
            )
        except OSError as error:
            raise ItemfoldError(f"cannot load the TLS files (is the key's password right?): {error}") from None
        return context


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, fetch: Callable[[], str]) -> None:
        self._fetch = fetch

    async def token(self) -> str:
        return await asyncio.to_thread(self._fetch)


class Client(Protocol):
    async def start(self) -> None: ...


AnyClient = TypeVar("AnyClient", bound=Client)


class Unreachable(ItemfoldError):
    """No broker answered, or none accepted the connection."""


@asynccontextmanager
async def connected(client: AnyClient, connection: Connection) -> AsyncIterator[AnyClient]:
    """Start an aiokafka consumer, producer or admin client and close it afterwards, each within a deadline."""
    try:
        await _start(client, connection)
        yield client
    finally:
        await _close(client)


async def _start(client: Client, connection: Connection) -> None:
    where = connection.bootstrap_servers
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await client.start()
    except (
        errors.SaslAuthenticationFailed,
        errors.UnsupportedSaslMechanismError,
        errors.IllegalSaslStateError,
    ) as error:
        raise ItemfoldError(
            f"Kafka at {where} refused the {connection.sasl_mechanism} login ({type(error).__name__})"
        ) from None
    except (errors.KafkaConnectionError, OSError):
        raise Unreachable(
            f"cannot reach Kafka at {where} over {connection.security_protocol}: "
            "check the address, the security protocol and any certificates"
        ) from None


async def _close(client: Any) -> None:
    # A client that has failed can raise anything as it closes, or wait for the broker for ever.
    with suppress(Exception):
        async with asyncio.timeout(CLOSE_SECONDS):
            await (client.stop() if hasattr(client, "stop") else client.close())
