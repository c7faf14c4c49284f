"""The alert rules and the dashboard's queries, as Prometheus reads them."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.cluster.guides import subheadings
from tests.testbed.chart import CHART, dashboard_queries, only, render
from tests.testbed.process import REPOSITORY, tool

CASES = Path(__file__).with_name("alerts_test.yaml")


def promtool(*args):
    command = [tool("promtool", "it comes with Prometheus; on Debian, install `prometheus`"), *args]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout + result.stderr


def test_each_alert_fires_when_it_should_and_not_before():
    status, output = promtool("test", "rules", CASES)
    assert status == 0, output


def test_every_alert_has_a_quiet_case_and_a_firing_one():
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    shown = {(case["alertname"], bool(case["exp_alerts"])) for case in cases}
    assert shown == {(rule["alert"], firing) for rule in group["rules"] for firing in (False, True)}


def test_the_dashboards_queries_parse(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query in dashboard_queries()]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    status, output = promtool("check", "rules", tmp_path / "rules")
    assert status == 0, output


def test_every_alert_links_to_its_own_section_of_the_runbook():
    url = "https://wiki.example.com/citadel/runbook"
    objects = render(values={"monitoring": {"alerts": True, "runbookURL": url}})
    (group,) = only(objects, "PrometheusRule")["spec"]["groups"]
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in group["rules"]}
    sections = subheadings(REPOSITORY / "docs/runbook.md", "Alerts")
    assert links == {name: f"{url}#{name.lower()}" for name in sections}
