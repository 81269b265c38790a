import json
import math
import re
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.deploy.test_dashboards import DASHBOARDS, PANELS, RECORDED
from tests.deploy.tools import ROOT, output_of, tool
from tests.deploy.traffic import SESSION, traffic
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.deploy

RULES = ROOT / "dashboards/prometheus"
VARIABLES = {"$__rate_interval": "5m", "$__range": "1h", "$job": "itemfold-.*", "$instance": ".*"}


class Prometheus:
    def __init__(self, directory, **services):
        self.address = f"127.0.0.1:{free_port()}"
        jobs = [
            {"job_name": f"itemfold-{name}", "static_configs": [{"targets": [f"127.0.0.1:{service.port}"]}]}
            for name, service in services.items()
        ]
        every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = directory / "prometheus.yaml"
        config.write_text(
            yaml.dump({"global": every, "rule_files": [str(RULES / "rules.yaml")], "scrape_configs": jobs})
        )
        flags = [f"--config.file={config}", f"--storage.tsdb.path={directory}/data", "--log.level=warn"]
        self.process = subprocess.Popen([tool("prometheus"), *flags, f"--web.listen-address={self.address}"])

    def query(self, expression):
        """The series that have a number, as `(labels, value)`. None while Prometheus starts."""
        for variable, value in VARIABLES.items():
            expression = expression.replace(variable, value)
        url = f"http://{self.address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.urlopen(url) as response:
                found = json.load(response)["data"]["result"]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, f"{expression}: {error}"
            return None
        return [(each["metric"], value) for each in found if math.isfinite(value := float(each["value"][1]))]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def test_the_rules_fire_when_they_should():
    assert "SUCCESS" in output_of(tool("promtool"), "test", "rules", RULES / "rules.test.yaml")


def test_every_panel_shows_data_from_a_running_operator_cache_and_export(deployment, tmp_path):
    deployment.create_topics(2)
    operator = deployment.start_operator().ready()
    cache = deployment.start("cache", "--state-dir", deployment.state_dir("cache")).ready()
    export = deployment.start("export", "--tables", tmp_path / "tables", "--commit-seconds", 0.1).ready()
    targets = [(panel["title"], target) for panel in PANELS for target in panel["targets"]]
    variables = [each["query"] for each in DASHBOARDS[0]["templating"]["list"] if each["type"] == "query"]

    with Prometheus(tmp_path, operator=operator, cache=cache, export=export) as prometheus:
        wait_until(lambda: len(prometheus.query("itemfold_build_info") or []) == 3, "a scrape before any traffic")
        deployment.produce(traffic())
        deployment.drain()
        wait_until(lambda: cache.get(f"/v1/sessions/{SESSION}/history")[0] == 200, "a history")

        def empty():
            expressions = [target["expr"] for _, target in targets] + sorted(RECORDED)
            return [expression for expression in expressions if not prometheus.query(expression)]

        wait_until(lambda: not empty(), lambda: f"data in {empty()}", 30)

        for title, target in targets:
            named = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
            assert all(labels.keys() == named for labels, _ in prometheus.query(target["expr"])), title
        for variable in variables:
            among, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable).groups()
            assert len({labels[label] for labels, _ in prometheus.query(among)}) == 3
        ((_, share),) = prometheus.query(dict(targets)["Share dropped"]["expr"])
        echoes, items = operator.metric("itemfold_echoes_total"), operator.metric("itemfold_items_total")
        assert 0 < share < 1
        wait_until(
            lambda: (
                prometheus.query(dict(targets)["Share dropped"]["expr"])[0][1]
                == pytest.approx(echoes / (echoes + items), rel=0.1)
            ),
            "the share that the operator counted",
        )
        firing = 'ALERTS{alertstate="firing"}'
        wait_until(lambda: "ItemfoldDeadLetters" in str(prometheus.query(firing)), "the alert on the bad record")

    for service in (operator, cache, export):
        output_of(tool("promtool"), "check", "metrics", input=service.get("/metrics")[1].decode())
