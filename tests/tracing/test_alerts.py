"""The alert rules, run by `promtool` on series that should fire each, and on a healthy server's."""

import json
import re
import subprocess
import sys
from pathlib import Path

RULES = Path(__file__).parents[2] / "monitoring/alerts.yml"

# One sample a minute, for two hours.
HEALTHY = {
    "up": "1x120",
    "recore_healthy": "1x120",
    'recore_errors_total{status="not_found"}': "0+5x120",
    'recore_errors_total{status="disk"}': "3x120",
    "recore_disk_bytes": "1000x120",
    "recore_disk_free_bytes": "1000000-10x120",
    "recore_background_failing": "0x120",
    'recore_keys_total{operation="update"}': "0+100x120",
    "recore_checkpoint_age_seconds": "600x120",
    "recore_log_unsynced_seconds": "0.2x118 3 0.2",
    "recore_follower_lag_seconds": "0.1x117 40 100 0.1",
    "recore_lost_partitions": "0x120",
    "recore_under_replicated_partitions": "0x110 40x9",
    "recore_credentials_failing": "0x120",
    "recore_refused_logins_total": "0x115 2x4",
}
CASES = [
    (None, {}),
    (None, {"recore_disk_bytes": None, "recore_checkpoint_age_seconds": None}),
    (None, {'recore_keys_total{operation="update"}': "9x120", "recore_checkpoint_age_seconds": "9000x120"}),
    (None, {"up": "0x120", "recore_healthy": None}),
    ("RecoreServerDown", {"up": "1x100 0x19", "recore_healthy": "1x100 stale"}),
    ("RecoreNotServing", {"recore_healthy": "1x100 0x19"}),
    ("RecoreRequestsFailing", {'recore_errors_total{status="disk"}': "3x118 4 4"}),
    ("RecoreRequestsFailing", {'recore_errors_total{status="damaged"}': "_x119 1 1"}),
    ("RecorePartitionsLost", {"recore_lost_partitions": "0x118 3 3"}),
    ("RecoreTooFewCopies", {"recore_under_replicated_partitions": "0x80 40x39"}),
    ("RecoreDiskFilling", {"recore_disk_free_bytes": "1000000-5000x120"}),
    ("RecoreCompactionFailing", {"recore_background_failing": "0x100 1x19"}),
    ("RecoreLogSyncSlow", {"recore_log_unsynced_seconds": "0.2x100 2x19"}),
    ("RecoreFollowerBehind", {"recore_follower_lag_seconds": "0.1x100 60+60x19"}),
    ("RecoreCheckpointOld", {"recore_checkpoint_age_seconds": "3000+60x120"}),
    ("RecoreCheckpointOld", {"recore_checkpoint_age_seconds": None}),
    ("RecoreCredentialsUnusable", {"recore_credentials_failing": "0x100 1x19"}),
    ("RecoreLoginsRefused", {"recore_refused_logins_total": "0+5x120"}),
]


def case(alert, changes):
    def labelled(series):
        name, _, labels = series.rstrip("}").partition("{")
        return f'{name}{{job="j",instance="i",server="s",{labels}}}'

    series = [{"series": labelled(name), "values": it} for name, it in (HEALTHY | changes).items() if it]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    check = {"expr": 'sum by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "2h"}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check | {"exp_samples": firing}]}


def test_each_rule_fires_for_its_cause_and_for_no_other(tmp_path):
    assert {alert for alert, _ in CASES if alert} == set(re.findall(r"alert: (\w+)", RULES.read_text()))
    tests = {"rule_files": [str(RULES)], "tests": [case(*it) for it in CASES]}
    (path := tmp_path / "tests.yml").write_text(json.dumps(tests))
    subprocess.run([Path(sys.executable).with_name("promtool"), "test", "rules", path], check=True)
