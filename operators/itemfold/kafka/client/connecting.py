"""Starting and closing a client, and what to tell a user whose cluster cannot be reached."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Protocol, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.internals.consuming import patch_consumer
from itemfold.kafka.client.internals.network import patch_network, resets_as_kafka_errors
from itemfold.kafka.client.internals.producing import abandon, patch_producer
from itemfold.kafka.connection import Connection, Unreachable

CONNECT_SECONDS = 15
CLOSE_SECONDS = 5
PROBE_SECONDS = 10


def client_options(connection: Connection) -> dict[str, Any]:
    """Return the arguments that aiokafka's consumer, producer and admin client have in common."""
    return {
        "bootstrap_servers": connection.bootstrap_servers.split(","),
        "client_id": "itemfold",
        "security_protocol": connection.security_protocol,
        "ssl_context": connection.ssl_context,
        "sasl_mechanism": connection.sasl_mechanism,
        "sasl_plain_username": connection.sasl_username,
        "sasl_plain_password": connection.sasl_password,
        "sasl_oauth_token_provider": connection.oauth_token
        and _TokenProvider(connection.oauth_token, connection.sasl_extensions),
    }


class _NoToken(errors.KafkaConnectionError):  # type: ignore[misc]
    """A failed hook, as an error that aiokafka retries. Any other kind would end its background tasks."""


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, fetch: Callable[[], str], extensions: Iterable[tuple[str, str]]) -> None:
        self._fetch, self._extensions = fetch, dict(extensions)

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        try:
            token = await asyncio.to_thread(self._fetch)
        except Exception as error:
            raise _NoToken(f"raised {type(error).__name__}") from None  # Its text may hold a secret.
        if not isinstance(token, str) or not token.strip():
            raise _NoToken("returned no token as a string")
        return token.strip()


class Client(Protocol):
    async def start(self) -> None: ...


AnyClient = TypeVar("AnyClient", bound=Client)


@asynccontextmanager
async def connected(client: AnyClient, connection: Connection) -> AsyncIterator[AnyClient]:
    """Start an aiokafka consumer, producer or admin client and close it afterwards, each within a deadline."""
    try:
        await _start(client, connection)
        if isinstance(client, AIOKafkaConsumer):
            patch_consumer(client)
        elif isinstance(client, AIOKafkaProducer):
            patch_producer(client)
        yield client
    finally:
        await asyncio.shield(_close(client))  # A cancellation must not leave it half closed.


async def _start(client: Client, connection: Connection) -> None:
    # With a token that the broker has rejected, a client starts as if all were well.
    must_choose = connection.oauth_token or "," in connection.bootstrap_servers
    patch_network(client, await _first_to_answer(connection) if must_choose else None)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            with resets_as_kafka_errors():
                await client.start()
    except (errors.KafkaConnectionError, OSError):
        await _first_to_answer(connection)
        where = connection.bootstrap_servers
        raise Unreachable(
            f"Kafka at {where} answers, but its cluster does not: check the advertised listeners"
        ) from None


async def _first_to_answer(connection: Connection) -> str:
    """Return a bootstrap server that answers, or raise the cause. aiokafka gives one error for every cause."""

    async def attempt(server: str) -> tuple[str, ItemfoldError | None]:
        ((host, port, _),) = collect_hosts(server)
        return server, await _try_broker(connection, host, port)

    attempts = [asyncio.create_task(attempt(server.strip())) for server in connection.bootstrap_servers.split(",")]
    problems = []
    try:
        for finished in asyncio.as_completed(attempts):
            server, problem = await finished
            if problem is None:
                return server
            problems.append(problem)
    finally:
        for task in attempts:
            task.cancel()
    raise min(problems, key=lambda problem: isinstance(problem, Unreachable)) from None  # A refusal says more.


async def _try_broker(connection: Connection, host: str, port: int) -> ItemfoldError | None:
    where = f"Kafka at {host}:{port}"
    options = client_options(connection)
    del options["bootstrap_servers"]
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            with resets_as_kafka_errors(), closing(await create_conn(host, port, **options)) as link:
                metadata = await link.send(MetadataRequest([]))
    except (errors.KafkaError, OSError) as error:
        return _explain_failure(
            error.__cause__ if isinstance(error.__cause__, ssl.SSLError) else error, where, connection
        )
    if connection.oauth_token and not metadata.brokers:
        return Unreachable(f"{where} refused the OAUTHBEARER login: check the token that the hook returns")
    return None


def _explain_failure(error: Exception, where: str, connection: Connection) -> ItemfoldError:
    protocol, mechanism = connection.security_protocol, connection.sasl_mechanism
    match error:
        case errors.SaslAuthenticationFailed():
            password = connection.sasl_password or ""
            odd = "" if password and password == password.strip() else ", which is empty or has white space at an end"
            return ItemfoldError(f"{where} refused the {mechanism} login: check the user name and the password{odd}")
        case errors.UnsupportedSaslMechanismError():
            return ItemfoldError(f"{where} does not offer {mechanism}: check --sasl-mechanism")
        case errors.IllegalSaslStateError():
            return ItemfoldError(f"{where} takes no SASL login: check --security-protocol")
        case ssl.SSLCertVerificationError():
            return ItemfoldError(
                f"cannot trust {where} ({error.verify_message}): check --ssl-ca-file and the host name"
            )
        case ssl.SSLError(reason=str(alert)) if "CERTIFICATE" in alert or "UNKNOWN_CA" in alert:
            return ItemfoldError(
                f"{where} wants a client certificate that it trusts: check --ssl-cert-file and --ssl-key-file"
            )
        case _NoToken():
            return Unreachable(f"cannot log in to {where}: --oauth-token-hook {error.args[0]}")
    advice = "check --bootstrap-servers and --security-protocol, and that it is running"
    if protocol.endswith("SSL"):
        advice += ". Check also whether it wants a client certificate"
    return Unreachable(f"cannot reach {where} over {protocol}: {advice}")


async def _close(client: Any) -> None:
    # A client that has failed can raise anything as it closes, or wait for the broker for ever.
    with suppress(Exception):
        async with asyncio.timeout(CLOSE_SECONDS):
            await (client.stop() if hasattr(client, "stop") else client.close())
        return
    if isinstance(client, AIOKafkaProducer):
        await abandon(client)
