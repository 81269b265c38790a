"""Each way to secure a connection, through the real operator, and each way to get it wrong."""

import base64

import pytest
from aiokafka.conn import OAuthAuthenticator

from itemfold.kafka.client.connecting import client_options
from itemfold.kafka.connection import Connection
from tests.deploy.traffic import PRIVATE, traffic
from tests.security.cluster import KEY_PASSWORD, PASSWORD, unsigned_token
from tests.support.deployment import itemfold

BOM = "\ufeff"


def saved_on_windows(path, text):
    path.write_bytes((BOM + text.strip("\n") + "\n").replace("\n", "\r\n").encode())
    return path


@pytest.fixture
def token(tmp_path, monkeypatch):
    """The file that the OAUTHBEARER hooks read."""
    path = tmp_path / "token"
    path.write_text(unsigned_token() + "\n")
    monkeypatch.setenv("TOKEN_FILE", str(path))
    return path


def assert_discreet(output, token):
    # Cut to their ASCII parts, which JSON would leave as they are.
    for secret in (PASSWORD[-20:], KEY_PASSWORD, token.read_text().split(".")[1], PRIVATE[-13:], "test agent"):
        assert secret not in output
    assert base64.b64encode(traffic()[-1][1]).decode() not in output


WAYS = {
    "TLS": lambda cluster, _: cluster.settings("TLS", "SSL"),
    "mutual TLS": lambda cluster, _: cluster.mutual(),
    "mutual TLS, files from Windows": lambda cluster, folder: cluster.mutual(
        ssl_ca_file=saved_on_windows(folder / "ca", (cluster.files / "ca.pem").read_text()),
        ssl_cert_file=saved_on_windows(folder / "certificate", (cluster.files / "client.pem").read_text()),
        ssl_key_file=saved_on_windows(folder / "key", (cluster.files / "client.key").read_text()),
        ssl_key_password_file=saved_on_windows(folder / "password", KEY_PASSWORD),
        ssl_key_password=None,
    ),
    "PLAIN": lambda cluster, _: cluster.login("PLAIN"),
    "SCRAM-SHA-256": lambda cluster, _: cluster.login("SCRAM-SHA-256"),
    "SCRAM-SHA-512, a file from Windows over the variable": lambda cluster, folder: cluster.login(
        "SCRAM-SHA-512", sasl_password_file=saved_on_windows(folder / "password", PASSWORD), sasl_password="stale"
    ),
    "OAUTHBEARER": lambda cluster, _: cluster.oauth("from_file") | {"ITEMFOLD_SASL_EXTENSION": "cluster=lkc-1 pool=p"},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_operator_folds_and_logs_no_secret_or_conversation(way, cluster, deployment, token, tmp_path):
    deployment.produce(traffic())

    operator = deployment.start_operator("--log-level", "debug", env=WAYS[way](cluster, tmp_path)).ready()
    deployment.drain()

    assert PRIVATE in str(deployment.events("items"))
    assert operator.stop() == 0
    assert "listening" in operator.output()
    assert_discreet(operator.output(), token)


MISTAKES = {
    "wrong PLAIN password": (lambda c: c.login("PLAIN", sasl_password=PASSWORD + "!"), "refused the PLAIN login"),
    "wrong SCRAM password": (
        lambda c: c.login("SCRAM-SHA-512", sasl_password=PASSWORD + "!"),
        "refused the SCRAM-SHA-512 login",
    ),
    "a space after the password": (lambda c: c.login("PLAIN", sasl_password=PASSWORD + " "), "white space at an end"),
    "mechanism not offered": (
        lambda c: c.new_restricted_user()[1] | {"ITEMFOLD_SASL_MECHANISM": "SCRAM-SHA-256"},
        "does not offer SCRAM-SHA-256",
    ),
    "untrusted CA": (lambda c: c.settings("TLS", "SSL", ssl_ca_file=c.files / "other-ca.pem"), "cannot trust Kafka"),
    "another host's certificate": (
        lambda c: c.settings(
            "TLS", "SSL", bootstrap_servers=c.broker.addresses["TLS"].replace("127.0.0.1", "localhost")
        ),
        "Hostname mismatch",
    ),
    "no client certificate": (lambda c: c.settings("MUTUAL", "SSL"), "wants a client certificate"),
    "unknown client certificate": (
        lambda c: c.settings("MUTUAL", "SSL", ssl_cert_file=c.files / "unknown-client.pem"),
        "wants a client certificate",
    ),
    "wrong key password": (lambda c: c.mutual(ssl_key_password=KEY_PASSWORD + "!"), "key's password"),
    "no TLS to a TLS port": (lambda c: c.settings("TLS", "PLAINTEXT"), "--security-protocol"),
    "a CA that would be ignored": (
        lambda c: c.login("PLAIN", security_protocol="SASL_PLAINTEXT"),
        "TLS files need --security-protocol",
    ),
    "a login that would be ignored": (lambda c: c.login("PLAIN", security_protocol="SSL"), "a SASL login needs"),
    "a hook that raises": (lambda c: c.oauth("broken"), "--oauth-token-hook raised RuntimeError"),
    "a hook that returns nothing": (lambda c: c.oauth("forgetful"), "returned no token"),
    "a token that has expired": (lambda c: c.oauth("expired"), "refused the OAUTHBEARER login"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_stops_the_operator_with_one_clear_line(mistake, cluster, token, tmp_path):
    settings, cause = MISTAKES[mistake]

    done = itemfold("run", "--state-dir", tmp_path, "--http-port", 0, "--log-level", "debug", env=settings(cluster))

    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("{"))
    assert (done.returncode, cause in line) == (2, True), line
    assert_discreet(done.stdout + done.stderr, token)


async def test_sasl_extensions_go_with_the_token():
    connection = Connection(security_protocol="SASL_SSL", oauth_token=lambda: "t", sasl_extensions=(("cluster", "c1"),))
    login = OAuthAuthenticator(sasl_oauth_token_provider=client_options(connection)["sasl_oauth_token_provider"])

    assert (await login.step(None))[0] == b"n,,\x01auth=Bearer t\x01cluster=c1\x01\x01"
