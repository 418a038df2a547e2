"""Prometheus's files and the dashboard. integrations/vllm/test_prometheus.py runs them against a real server."""

import re
from itertools import combinations
from pathlib import Path

import pytest
import yaml
from deploy.kit import DASHBOARD, DEPLOY, ROOT, RULES, dashboard_queries, needs, run

from weft_attn import telemetry
from weft_attn.integrations.prometheus._families import families

RULE_TESTS = Path(__file__).with_name("rules_test.yml")
ALERTS = set(re.findall(r"- alert: (\w+)", RULES.read_text()))


@needs("promtool")
def test_the_config_and_the_rules_are_valid():
    assert "rules found" in run("promtool", "check", "config", "--lint-fatal", DEPLOY / "prometheus" / "prometheus.yml")


@needs("promtool")
def test_the_rules_record_fire_and_stay_silent():
    assert "SUCCESS" in run("promtool", "test", "rules", RULE_TESTS)


def test_each_alert_is_tested_both_ways_and_has_a_remedy():
    cases = [
        case for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for case in test.get("alert_rule_test", [])
    ]
    tested = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tested == {(alert, firing) for alert in ALERTS for firing in (False, True)}
    page = (ROOT / "docs" / "deployment.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(Weft\w+)` \|", page, re.MULTILINE)) == ALERTS


@needs("promtool")
@pytest.mark.parametrize("decode_tier", ["portable", "hopper"])
def test_the_queries_that_need_a_gpu_return_data_for_one(tmp_path, decode_tier):
    measured = telemetry.Measured(telemetry.Histogram(seconds=6.0), bytes=1e13, flops=1e15)
    snapshot = telemetry.Snapshot(
        activity={
            telemetry.Series(*series): telemetry.Activity(100, 0, {"large": measured})
            for series in (("decode", decode_tier), ("prefill", "portable"))
        },
        fallbacks={"dtype": 1},
        peaks=telemetry.Peaks(3e12, 1e15),
    )
    queries = dashboard_queries(needing_a_gpu=True)
    assert queries
    expect(tmp_path, snapshot, {f"group(({query}) > 0)": 1 for query in queries})


@needs("promtool")
def test_the_share_that_prefixes_save_is_over_both_tiers(tmp_path):
    sizes = {"large": telemetry.Measured(telemetry.Histogram(seconds=6.0), bytes=60, flops=0)}
    activity = {
        telemetry.Series("decode", "portable"): telemetry.Activity(1, 0, sizes, saved_bytes=360),
        telemetry.Series("decode", "hopper"): telemetry.Activity(1, 0, sizes),
    }
    (query,) = (query for query in dashboard_queries(needing_a_gpu=False) if "saved_bytes" in query)
    expect(tmp_path, telemetry.Snapshot(activity=activity), {f"sum({query})": 0.75})


def expect(tmp_path, snapshot, answers):
    """The series come from the exporter, and each count grows by its own value every minute."""
    series = [
        {
            "series": sample.name + "{" + ",".join(f'{name}="{value}"' for name, value in sample.labels.items()) + "}",
            "values": f"{sample.value:f}+{0 if family.type == 'gauge' else sample.value:f}x10",
        }
        for family in families(snapshot, {"job": "llm", "instance": "a", "model_name": "m", "engine": "0", "rank": "0"})
        for sample in family.samples
    ]
    cases = [
        {"expr": query, "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": value}]}
        for query, value in answers.items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yml")


def test_panels_have_their_own_ids_and_places():
    def cells(x, y, w, h):
        return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}

    for first, second in combinations(DASHBOARD["panels"], 2):
        assert first["id"] != second["id"]
        assert not cells(**first["gridPos"]) & cells(**second["gridPos"])


def test_a_label_value_stays_text_in_a_query():
    """Grafana escapes a variable's value as a regular expression if it may have several."""
    variables = {variable["name"] for variable in DASHBOARD["templating"]["list"] if variable.get("multi")}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            used = set(re.findall(r"(...)\$(?!__)(\w+)", target["expr"]))
            assert used <= {('=~"', name) for name in variables}
