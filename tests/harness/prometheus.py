"""A real Prometheus that scrapes pickers as the chart's ServiceMonitor would, and evaluates a release's alert rules."""

import json

import httpx

from tests.harness.processes import Process, free_port
from tests.harness.tools import program

MONITORED = {"metrics": {"alerts": {"enabled": True}, "dashboard": {"enabled": True}}}
"""The values that a release needs here."""


def dashboard(release):
    (text,) = release.find("ConfigMap", "-dashboard")["data"].values()
    return json.loads(text)


def dashboard_queries(release):
    """By panel and legend, as Grafana would send them."""
    return {
        f"{panel['title']}: {target['legendFormat']}": target["expr"].replace("$__rate_interval", "1m")
        for panel in dashboard(release)["panels"]
        for target in panel.get("targets", [])
    }


class Prometheus(Process):
    """Rules lose their `for`, so an alert fires as soon as its condition holds. The metrics ports must be open."""

    def __init__(self, folder, release, *metrics_ports):
        service, port = release.find("Service", "-metrics"), free_port()
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        # The operator's target labels. A series' own label of the same name gets the prefix `exported_`.
        labels = {"namespace": namespace, "service": name, "endpoint": service["spec"]["ports"][0]["name"]}
        targets = [
            {"targets": [f"127.0.0.1:{number}"], "labels": labels | {"pod": f"picker-{index}", "container": "epp"}}
            for index, number in enumerate(metrics_ports)
        ]
        groups = [
            group | {"rules": [rule | {"for": "0s"} for rule in group["rules"]]}
            for group in release.find("PrometheusRule")["spec"]["groups"]
        ]
        folder = folder / f"prometheus-{port}"
        folder.mkdir()
        (folder / "rules.yaml").write_text(json.dumps({"groups": groups}))
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": name, "static_configs": targets}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        super().__init__([program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"], folder / "log", cwd=folder)
        self._http = httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", timeout=60, verify=False)
        self.wait_until(lambda: "ready to receive" in self.log, "Prometheus")
        self.wait_until(lambda: len(self.query("up")) == len(metrics_ports), "the first scrapes")
        self.wait_for_rules()

    def _get(self, path, **params):
        reply = self._http.get(path, params=params)
        assert reply.is_success, f"{params}: {reply.text}"
        return reply.json()["data"]

    def query(self, expression):
        """Each series as (labels, value)."""
        return [
            (series["metric"], float(series["value"][1])) for series in self._get("/query", query=expression)["result"]
        ]

    def wait_for_rules(self):
        """Returns once every rule has been evaluated after this call began, without error."""

        def rules():
            return [rule for group in self._get("/rules")["groups"] for rule in group["rules"]]

        for _ in range(2):  # The first evaluation to end may have begun earlier.
            before = rules()
            self.wait_until(
                lambda before=before: all(
                    a["lastEvaluation"] != b["lastEvaluation"] for a, b in zip(before, rules(), strict=True)
                )
            )
        assert [rule.get("lastError") for rule in rules() if rule["health"] != "ok"] == []

    def firing(self):
        """Each alert's `labels` and `annotations`, by its name."""
        alerts = self._get("/alerts")["alerts"]
        return {alert["labels"]["alertname"]: alert for alert in alerts if alert["state"] == "firing"}

    def __exit__(self, *_):
        self._http.close()
        self.kill()
