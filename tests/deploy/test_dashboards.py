"""What can be checked with no Prometheus: that dashboards, rules, docs and the catalogue agree."""

import json
import re
import sys

import pytest
import yaml

from dashboards.build import generated_files
from itemfold.observe.metrics import CacheMetrics, ExportMetrics, OperatorMetrics
from tests.deploy.tools import ROOT

DASHBOARDS = [json.loads(path.read_text()) for path in sorted(ROOT.glob("dashboards/grafana/*.json"))]
PANELS = [panel for dashboard in DASHBOARDS for panel in dashboard["panels"] if panel["type"] != "row"]
GROUPS = yaml.safe_load((ROOT / "dashboards/prometheus/rules.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}
RECORDED = {rule["record"] for group in GROUPS for rule in group["rules"] if "record" in rule}


def catalogue():
    """Each metric's name, as it is scraped, with its type and labels."""
    found = {}
    for metrics in (OperatorMetrics(), CacheMetrics(), ExportMetrics()):
        for collector in metrics.registry._collector_to_names:
            for family in collector.collect():
                suffix = {"counter": "_total", "info": "_info"}.get(family.type, "")
                found[family.name + suffix] = (family.type, set(getattr(collector, "_labelnames", ())))
    return {name: shape for name, shape in found.items() if name.startswith("itemfold_")}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these metrics")
def test_a_scrape_by_name_finds_the_metrics_of_the_process():
    (memory,) = CacheMetrics().registry.restricted_registry(["process_resident_memory_bytes"]).collect()
    assert memory.samples[0].value > 0


@pytest.mark.parametrize("path", generated_files(), ids=lambda path: path.name)
def test_generated_files_are_current(path):
    assert path.read_text() == generated_files()[path], "run `python -m dashboards.build`"


def test_every_panel_explains_itself_and_follows_the_variables():
    assert [[each["name"] for each in dashboard["templating"]["list"]] for dashboard in DASHBOARDS] == [
        ["datasource", "job", "instance"]
    ] * 2
    for panel in PANELS:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        for target in panel["targets"]:
            assert set(re.findall(r"\{.*?\}", target["expr"])) == {'{job=~"$job", instance=~"$instance"}'}
            assert set(re.findall(r"\[(.*?)\]", target["expr"])) <= {"$__rate_interval", "$__range"}


def test_rules_use_only_metrics_that_exist():
    expressions = " ".join(rule["expr"] for group in GROUPS for rule in group["rules"])
    used = {re.sub("_(bucket|count)$", "", name) for name in re.findall(r"[\w:]*itemfold_[\w:]+", expressions)}
    assert used - RECORDED <= catalogue().keys()


def test_every_alert_has_a_runbook_entry_and_a_case_in_which_it_fires():
    cases = yaml.safe_load((ROOT / "dashboards/prometheus/rules.test.yaml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case.get("alert_rule_test", []) if check["exp_alerts"]}

    assert fired == ALERTS.keys()
    assert set(re.findall(r"^## (Itemfold\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)) == ALERTS.keys()
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
