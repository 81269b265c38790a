"""One real broker with a listener for each kind of security, and the authorizer on."""

import base64
import json
import time
from pathlib import Path

import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization

from tests.support.broker import Broker

USER = "operator"
PASSWORD = "pässword with=awkward marks-71c3"
KEY_PASSWORD = "key-password-90ab"
RESTRICTED_USERS = [f"restricted-{number}" for number in range(64)]
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
LOGIN = "org.apache.kafka.common.security"


def unsigned_token():
    """A JSON Web Token of the kind that Kafka's built-in validator takes."""
    parts = ({"alg": "none"}, {"sub": USER, "exp": int(time.time()) + 3600})
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


def pkcs8(certificate, password=None):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    lock = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)


class SecuredCluster:
    """`USER` and the plain listener may do anything. Restricted users may do what they are granted."""

    def __init__(self, directory):
        self.files = Path(directory)
        self._write_certificates()
        listeners = {"TLS": "SSL", "MUTUAL": "SSL", "SASLTLS": "SASL_SSL", "SASL": "SASL_PLAINTEXT"}
        listeners["BRIEF"] = "SASL_SSL"  # Its logins end within seconds.
        self.broker = Broker(self.files / "kafka", listeners=listeners, settings=self._settings())
        self._unused = iter(RESTRICTED_USERS)

    def _write_certificates(self):
        authority, stranger = trustme.CA(), trustme.CA()
        server = authority.issue_cert("127.0.0.1")
        client, unknown = (issuer.issue_cert("client.example", common_name=USER) for issuer in (authority, stranger))
        for name, content in {
            "ca.pem": authority.cert_pem.bytes(),
            "other-ca.pem": stranger.cert_pem.bytes(),
            "server.pem": pkcs8(server) + server.cert_chain_pems[0].bytes(),
            "client.pem": client.cert_chain_pems[0].bytes(),
            "client.key": pkcs8(client, KEY_PASSWORD),
            "unknown-client.pem": unknown.private_key_and_cert_chain_pem.bytes(),
        }.items():
            (self.files / name).write_bytes(content)

    def _settings(self):
        escaped = PASSWORD.replace("ä", r"\u00e4")  # Properties files are Latin-1.
        users = " ".join(f'user_{user}="{escaped}"' for user in (USER, *RESTRICTED_USERS))
        plain = f"{LOGIN}.plain.PlainLoginModule required {users};"
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.files / "server.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.files / "ca.pem",
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/,DEFAULT",
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl.plain.sasl.jaas.config": plain,
            "listener.name.sasltls.sasl.enabled.mechanisms": ",".join(MECHANISMS),
            "listener.name.sasltls.plain.sasl.jaas.config": plain,
            "listener.name.sasltls.scram-sha-256.sasl.jaas.config": f"{LOGIN}.scram.ScramLoginModule required;",
            "listener.name.sasltls.scram-sha-512.sasl.jaas.config": f"{LOGIN}.scram.ScramLoginModule required;",
            "listener.name.sasltls.oauthbearer.sasl.jaas.config": (
                f'{LOGIN}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
            ),
            "listener.name.brief.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.brief.scram-sha-512.sasl.jaas.config": f"{LOGIN}.scram.ScramLoginModule required;",
            "listener.name.brief.scram-sha-512.connections.max.reauth.ms": 10_000,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{USER}",
        }

    def __enter__(self):
        self.broker.start()
        self.admin = admin.AdminClient({"bootstrap.servers": self.broker.address, "log_level": 0})
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            kind = admin.ScramCredentialInfo(mechanism, 4096)
            credential = admin.UserScramCredentialUpsertion(USER, kind, PASSWORD.encode())
            self.admin.alter_user_scram_credentials([credential])[USER].result(30)
        return self

    def __exit__(self, *_):
        del self.admin
        self.broker.kill()

    def settings(self, listener, protocol, **more):
        """The environment for a command that uses this listener."""
        values = {"bootstrap_servers": self.broker.addresses[listener], "security_protocol": protocol}
        if protocol.endswith("SSL"):
            values["ssl_ca_file"] = self.files / "ca.pem"
        return {f"ITEMFOLD_{name.upper()}": str(value) for name, value in (values | more).items() if value}

    def login(self, mechanism, **more):
        values = {"sasl_mechanism": mechanism, "sasl_username": USER, "sasl_password": PASSWORD}
        return self.settings("SASLTLS", "SASL_SSL", **values | more)

    def mutual(self, **more):
        values = {
            "ssl_cert_file": self.files / "client.pem",
            "ssl_key_file": self.files / "client.key",
            "ssl_key_password": KEY_PASSWORD,
        }
        return self.settings("MUTUAL", "SSL", **values | more)

    def oauth(self, hook):
        settings = {"sasl_mechanism": "OAUTHBEARER", "oauth_token_hook": f"hooks:{hook}"}
        return self.settings("SASLTLS", "SASL_SSL", **settings) | {"PYTHONPATH": str(Path(__file__).parent)}

    def new_restricted_user(self):
        user = next(self._unused)
        return user, self.settings("SASL", "SASL_PLAINTEXT", sasl_username=user, sasl_password=PASSWORD)
