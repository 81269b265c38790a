"""How to reach a cluster."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from itemfold.errors import ItemfoldError

if TYPE_CHECKING:
    import ssl

RAW = "raw"


@dataclass(frozen=True)
class Connection:
    """A Kafka cluster, the credentials for it, and the prefix of one deployment's topics.

    The fields are the commands' Kafka options, with these differences:

    - `ssl_key_password`, `sasl_password`: The passwords themselves, not files.
    - `oauth_token`: A function that returns a current OAUTHBEARER token. It is called in a thread, for each new
      connection to a broker.
    - `sasl_extensions`: Pairs of a key and a value, to send with that token.
    """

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
    sasl_extensions: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        # Ignoring these would leave a user believing that the connection is protected.
        if (self.ssl_ca_file or self.ssl_cert_file) and not self.security_protocol.endswith("SSL"):
            raise ItemfoldError("TLS files need --security-protocol SSL or SASL_SSL")
        if (self.sasl_username or self.oauth_token) and not self.security_protocol.startswith("SASL"):
            raise ItemfoldError("a SASL login needs --security-protocol SASL_SSL or SASL_PLAINTEXT")
        if self.sasl_extensions and not self.oauth_token:
            raise ItemfoldError("SASL extensions need OAUTHBEARER")
        if self.ssl_key_file and not self.ssl_cert_file:
            raise ItemfoldError("--ssl-key-file needs --ssl-cert-file")

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    @cached_property
    def ssl_context(self) -> "ssl.SSLContext | None":
        if not self.security_protocol.endswith("SSL"):
            return None
        import ssl  # A tap without TLS starts without it.

        try:
            context = ssl.create_default_context(cafile=self.ssl_ca_file)
            if self.ssl_cert_file:
                # Without a password OpenSSL would prompt on the terminal.
                context.load_cert_chain(self.ssl_cert_file, self.ssl_key_file, self.ssl_key_password or "")
        except OSError as error:
            raise ItemfoldError(
                f"cannot load the TLS files (are they PEM, and is the key's password right?): {error}"
            ) from None
        return context


class Unreachable(ItemfoldError):
    """A failure to connect that may pass by itself, unlike a refused login or certificate."""
