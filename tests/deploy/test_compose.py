import json
import re
import sys
from pathlib import Path, PurePosixPath

import pytest
import yaml

from tests.deploy.image import local_environment
from tests.deploy.tools import ROOT, attempt, output_of, tool
from tests.deploy.traffic import SESSION, traffic
from tests.support.broker import BROKER_POM
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deploy

CONFIG = ("--file", ROOT / "deploy/compose.yaml", "config", "--format", "json")


@pytest.fixture(scope="module")
def services():
    return json.loads(output_of(tool("docker-compose"), *CONFIG, env={"ITEMFOLD_TOKEN": "a-token"}))["services"]


def bound_files(service):
    return {each["target"]: Path(each["source"]) for each in service.get("volumes", []) if each["type"] == "bind"}


def test_there_is_no_default_token():
    done = attempt(tool("docker-compose"), *CONFIG, env={"ITEMFOLD_TOKEN": ""})
    assert done.returncode != 0
    assert "ITEMFOLD_TOKEN" in done.stderr


def test_every_port_is_on_loopback(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_broker_is_the_one_that_the_tests_use_and_is_where_clients_look(services):
    kafka = services["kafka"]
    advertised = re.findall(r"//([^,]+)", kafka["environment"]["KAFKA_ADVERTISED_LISTENERS"])

    assert f"<version>{kafka['image'].split(':')[1]}</version>" in BROKER_POM.read_text()
    assert advertised == [
        "{host_ip}:{published}".format(**kafka["ports"][0]),
        services["operator"]["environment"]["ITEMFOLD_BOOTSTRAP_SERVERS"],
    ]


def test_prometheus_scrapes_both_services_and_loads_the_rules(services, tmp_path):
    for target, source in bound_files(services["prometheus"]).items():
        (tmp_path / PurePosixPath(target).name).write_bytes(source.read_bytes())
    jobs = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]

    assert "1 rule files found" in output_of(tool("promtool"), "check", "config", tmp_path / "prometheus.yml")
    assert [job["static_configs"][0]["targets"] for job in jobs] == [
        [f"{name}:{services[name]['environment']['ITEMFOLD_HTTP_PORT']}"] for name in ("operator", "cache")
    ]


def test_grafana_finds_the_dashboards(services):
    files = bound_files(services["grafana"])
    (provider,) = yaml.safe_load(files["/etc/grafana/provisioning/dashboards/itemfold.yaml"].read_text())["providers"]
    home = PurePosixPath(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])

    assert all(source.exists() for source in files.values())
    assert (files[provider["options"]["path"]] / home.relative_to(provider["options"]["path"])).is_file()


def test_the_rendered_services_create_topics_fold_and_serve(services, deployment):
    def environment(name):
        mounts = {each["target"]: deployment.state_dir(name) for each in services[name].get("volumes", [])}
        return local_environment(services[name]["command"], services[name]["environment"], mounts) | deployment.env

    created = deployment.itemfold(*services["topics"]["command"], env=environment("topics"))
    assert created.returncode == 0, created.stderr
    started = {
        name: deployment.start(*services[name]["command"], env=environment(name)) for name in ("operator", "cache")
    }
    deployment.produce(traffic())

    for name, service in started.items():
        _, _python, *check = services[name]["healthcheck"]["test"]
        assert attempt(sys.executable, *check, env={"ITEMFOLD_HTTP_PORT": str(service.ready().port)}).returncode == 0
        assert str(services[name]["ports"][0]["target"]) == services[name]["environment"]["ITEMFOLD_HTTP_PORT"]
    token = {"Authorization": "Bearer a-token"}
    wait_until(lambda: started["cache"].get(f"/v1/sessions/{SESSION}/history", token)[0] == 200, "a history")
