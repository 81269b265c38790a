"""A real S3-compatible server on loopback: SeaweedFS."""

import json
import subprocess
from contextlib import contextmanager, suppress

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.deploy.tools import tool
from tests.support.waiting import free_port, wait_until

BUCKET = "itemfold"


@contextmanager
def s3_server(folder):
    """Yields the variables that lead to it, and a client of its one bucket."""
    with s3_process(folder) as (env, store, _):
        yield env, store


@contextmanager
def s3_process(folder):
    """Yields the server's process too, for a test that pauses it."""
    folder.mkdir()
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    user = {"name": "tests", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1", "s3.port.iceberg": 0}
    flags |= {"dir": folder, "s3.config": "s3.json", "master.telemetry": "false", "master.volumeSizeLimitMB": 256}
    flags |= {"master.raftHashicorp": "true", "master.electionTimeout": "1s", "volume.minFreeSpace": "10MiB"}
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_REGION": "us-east-1",
    }
    store = S3Store(
        BUCKET, config={name.lower(): value for name, value in env.items()}, retry_config={"max_retries": 0}
    )

    def takes_writes():
        with suppress(BaseError, OSError):  # An administrator's first write makes the bucket.
            store.put("probe", bytes(5_000_000))
            store.put("probe", b"small")  # The first small object waits for volumes of its own.
            store.delete("probe")
            return True

    command = [tool("weed"), "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            wait_until(takes_writes, lambda: (folder / "log").read_text()[-2000:])
            yield env, store, server
        finally:
            server.kill()
