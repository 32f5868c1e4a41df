"""A real Prometheus on loopback."""

from contextlib import contextmanager

import aiohttp
import yaml

from mkgc.sandbox.processes import Processes, get_free_port
from mkgc.sandbox.programs import find_program

JOB = "mkgc/mkgc"


class Prometheus:
    def __init__(self, address):
        self._address = address

    async def get(self, endpoint, **parameters):
        """Return the response's data, or None while Prometheus starts."""
        url = f"http://{self._address}/api/v1/{endpoint}"
        try:
            async with aiohttp.request("GET", url, params=parameters) as response:
                if response.status == 503:
                    return None
                assert response.ok, await response.text()
                return (await response.json())["data"]
        except aiohttp.ClientConnectionError:
            return None

    async def query(self, expression):
        """Return the sample values, keyed by their label values: {"worker1 rejected": 2}."""
        if data := await self.get("query", query=expression):
            results = data["result"]
            return {
                " ".join(v for _, v in sorted(s["metric"].items())): float(s["value"][1]) for s in results
            }
        return None


@contextmanager
def run_prometheus(ports, groups=()):
    """Scrape `ports` with the labels that the chart's PodMonitor sets, and evaluate the rule `groups`."""
    targets = [
        {"targets": [f"127.0.0.1:{port}"], "labels": {"pod": f"mkgc-{number}", "namespace": "mkgc"}}
        for number, port in enumerate(ports)
    ]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "scrape_configs": [{"job_name": JOB, "honor_labels": True, "static_configs": targets}],
        "rule_files": ["rules.yml"],
    }
    processes, address = Processes(), f"127.0.0.1:{get_free_port()}"
    try:
        (processes.directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        (processes.directory / "rules.yml").write_text(yaml.safe_dump({"groups": list(groups)}))
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]
        processes.spawn("prometheus", find_program("prometheus"), *flags)
        yield Prometheus(address)
    finally:
        processes.close()
