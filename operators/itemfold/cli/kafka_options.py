"""What the commands that talk to Kafka share: connection and log options, and an event loop."""

import functools
import pkgutil
import re
import signal
from collections.abc import Callable, Coroutine
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

import click

from itemfold.cli.options import EXISTING_FILE, secret, setting
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.observe import log_output

if TYPE_CHECKING:
    import asyncio

Result = TypeVar("Result")

PROTOCOLS = click.Choice(["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"])
MECHANISMS = click.Choice(["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"])

compression_option = setting(
    "--compression",
    type=click.Choice(["none", "gzip", "snappy", "lz4", "zstd"]),
    default="lz4",
    callback=lambda _context, _option, name: None if name == "none" else name,
    help="How to compress the records that this command writes to Kafka.",
)

OPTIONS = (
    setting(
        "--bootstrap-servers",
        default=Connection.bootstrap_servers,
        help="Kafka's brokers, as HOST:PORT, comma-separated.",
    ),
    setting(
        "--prefix",
        default=Connection.prefix,
        help="The topics are PREFIX.raw, PREFIX.items and so on. The operator's group is PREFIX.operator.",
    ),
    setting(
        "--security-protocol",
        type=PROTOCOLS,
        default=Connection.security_protocol,
        help="SSL and SASL_SSL encrypt, and always verify the brokers' host names.",
    ),
    setting("--ssl-ca-file", type=EXISTING_FILE, help="The PEM certificates to trust, in place of the system's."),
    setting("--ssl-cert-file", type=EXISTING_FILE, help="The client's PEM certificate, for mutual TLS."),
    setting("--ssl-key-file", type=EXISTING_FILE, help="The PEM key of that certificate."),
    setting(
        "--ssl-key-password-file",
        type=EXISTING_FILE,
        help="A file that holds the key's password. Or set ITEMFOLD_SSL_KEY_PASSWORD to the password.",
    ),
    setting("--sasl-mechanism", type=MECHANISMS, default=Connection.sasl_mechanism, help="How to log in."),
    setting("--sasl-username", help="The user name, for PLAIN and SCRAM."),
    setting(
        "--sasl-password-file",
        type=EXISTING_FILE,
        help="A file that holds the user's password. Or set ITEMFOLD_SASL_PASSWORD to the password.",
    ),
    setting(
        "--oauth-token-hook",
        metavar="MODULE:FUNCTION",
        help="A Python function with no arguments that returns a current OAUTHBEARER token. It is called in a thread "
        "for every new connection.",
    ),
    setting(
        "--sasl-extension",
        multiple=True,
        metavar="KEY=VALUE",
        help="A pair to send with the OAUTHBEARER token. You can repeat it.",
    ),
    setting(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="info",
        help="The least severe messages to log.",
    ),
    setting(
        "--log-format",
        type=click.Choice(["json", "logfmt"]),
        default="json",
        help="How logs are written to standard error.",
    ),
)


def kafka_options(command: Callable[..., Result]) -> Callable[..., Result]:
    """Add the shared options to a command, set up logging, and pass it one `connection` argument."""

    @functools.wraps(command)
    def with_connection(**options: Any) -> Result:
        take = options.pop
        log_output.configure(take("log_level"), take("log_format"))
        connection = Connection(
            ssl_key_password=secret(take("ssl_key_password_file"), "ITEMFOLD_SSL_KEY_PASSWORD"),
            sasl_password=secret(take("sasl_password_file"), "ITEMFOLD_SASL_PASSWORD"),
            oauth_token=_load_hook(hook) if (hook := take("oauth_token_hook")) else None,
            sasl_extensions=tuple(map(_extension, take("sasl_extension"))),
            # The other options have the names of their fields.
            **{field.name: take(field.name) for field in fields(Connection) if field.name in options},
        )
        _check(connection)
        return command(connection=connection, **options)

    return functools.reduce(lambda function, option: option(function), reversed(OPTIONS), with_connection)


def _extension(pair: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([A-Za-z]+)=([ -~]+)", pair)) or found[1] == "auth":
        raise click.UsageError("--sasl-extension takes KEY=VALUE: a key of letters, and a value of printable ASCII")
    return found[1], found[2]


def _load_hook(name: str) -> Callable[[], str]:
    try:
        hook: Callable[[], str] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.UsageError(f"cannot load --oauth-token-hook: {error}. Put its module on PYTHONPATH") from None
    return hook


def _check(connection: Connection) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", connection.prefix):
        raise click.UsageError("--prefix takes up to 200 letters, digits, dots, dashes and underscores")
    if not all(re.fullmatch(r"\s*[^\s/]+:\d{1,5}\s*", server) for server in connection.bootstrap_servers.split(",")):
        raise click.UsageError(
            "--bootstrap-servers takes HOST:PORT, comma-separated, with no scheme such as PLAINTEXT://"
        )
    if not connection.security_protocol.startswith("SASL"):
        return
    if connection.sasl_mechanism == "OAUTHBEARER":
        if connection.oauth_token is None:
            raise click.UsageError("OAUTHBEARER needs --oauth-token-hook")
    elif connection.sasl_username is None or connection.sasl_password is None:
        raise click.UsageError("SASL needs --sasl-username, and --sasl-password-file or ITEMFOLD_SASL_PASSWORD")


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a command's coroutine, and report what Kafka refused as one line."""
    import uvloop  # A tap starts without these.

    from itemfold.kafka.client.failures import KafkaError

    try:
        return uvloop.run(work)
    except KafkaError as error:
        raise ItemfoldError(f"Kafka: {error}") from None


def stop_signal() -> "asyncio.Event":
    """Return an event that SIGTERM and SIGINT set."""
    import asyncio

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
