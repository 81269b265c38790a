"""A running `itemfold` process, seen through its HTTP port and its log."""

import os
import signal
import subprocess
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import free_port, wait_until


class Service:
    """A long-running command with an HTTP port: the operator or the cache."""

    def __init__(self, command, env, log):
        self.port = free_port()
        self.log = log
        with log.open("ab") as output:
            command = [*map(str, command), "--http-port", str(self.port)]
            self.process = subprocess.Popen(command, env=os.environ | env, stdout=output, stderr=output)

    def get(self, path, headers=None):
        """Return the status, the body and the headers. The status is None while nothing listens."""
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", headers=headers or {})
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return response.status, response.read(), response.headers
        except urllib.error.HTTPError as error:
            return error.code, error.read(), error.headers
        except OSError:
            return None, b"", {}

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.get(f"/metrics?name[]={name}")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return [sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]

    def metric(self, name, **labels):
        """The sum of the series with this name and these labels."""
        return sum(sample.value for sample in self.samples(name, **labels))

    def output(self):
        return self.log.read_text(errors="replace")

    def ready(self):
        def is_ready():
            assert self.process.poll() is None, f"exited {self.process.returncode}:\n{self.output()[-3000:]}"
            return self.get("/readyz")[0] == 200

        wait_until(is_ready, lambda: f"/readyz:\n{self.output()[-3000:]}")
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()
