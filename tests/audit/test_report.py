"""The report in headless Chromium, driven over its DevTools protocol."""

import itertools
import os
import re
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import pytest

from mkgc.audit.query.report import MAX_TIMELINE_RECORDS, MAX_WORKLOADS
from tests.audit.logs import FIXTURE, LINES, MALICIOUS_TEXT, Stream, create_mirror, run_audit, write_lines
from tests.support.waiting import wait_until

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-port=0"
)
VISIBLE_JOBS = "#jobs > ol > li:not([hidden]) summary strong"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("no chromium, chromium-browser or google-chrome is on PATH: install one to test the page")
    profile = tmp_path_factory.mktemp("chromium")
    # Chromium does not start as root with its sandbox on.
    flags = [*FLAGS.split(), *(["--no-sandbox"] if os.geteuid() == 0 else []), f"--user-data-dir={profile}"]
    with subprocess.Popen(
        [program, *flags, "about:blank"], stderr=subprocess.DEVNULL, process_group=0
    ) as process:
        yield profile / "DevToolsActivePort"
        os.killpg(process.pid, signal.SIGKILL)


class Page:
    def __init__(self, socket):
        self._socket, self._ids, self.events = socket, itertools.count(), []

    async def call_method(self, method, **params):
        message_id = next(self._ids)
        await self._socket.send_json({"id": message_id, "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=60)).get("id") != message_id:
            self.events.append(message)
        return message["result"]

    async def evaluate(self, expression):
        response = await self.call_method("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response
        return response["result"].get("value")

    async def get_texts(self, selector):
        return await self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")

    async def type_search(self, text):
        await self.evaluate("{ const box = document.getElementById('search'); box.focus(); box.select() }")
        await self.call_method("Input.insertText", text=text)


@asynccontextmanager
async def open_report(browser, directory, *args):
    """Fail if the page logs an error or requests any other URL."""
    url = write_lines(directory / "report.html", [run_audit(*args, "-o", "html").stdout.encode()]).as_uri()
    port = (await wait_until(lambda: browser.exists() and browser.read_text().split(), timeout=60))[0]
    async with aiohttp.ClientSession() as session:
        async with session.put(f"http://127.0.0.1:{port}/json/new") as reply:
            tab = await reply.json()
        async with session.ws_connect(tab["webSocketDebuggerUrl"]) as socket:
            page = Page(socket)
            for domain in ("Network", "Log", "Runtime"):
                await page.call_method(f"{domain}.enable")
            await page.call_method(
                "Emulation.setDeviceMetricsOverride", width=800, height=900, deviceScaleFactor=1, mobile=False
            )
            await page.call_method("Page.navigate", url=url)
            state = "location.protocol + document.readyState"
            await wait_until(lambda: page.evaluate(state), "file:complete", timeout=60)
            yield page
    requested_urls = [
        e["params"]["request"]["url"] for e in page.events if e["method"] == "Network.requestWillBeSent"
    ]
    assert requested_urls == [url]
    assert not [e for e in page.events if e["method"] in ("Log.entryAdded", "Runtime.exceptionThrown")]


async def test_the_report_has_problems_totals_jobs_breakdowns_and_verification(browser, tmp_path):
    async with open_report(browser, tmp_path, FIXTURE) as page:
        assert await page.evaluate("[...document.querySelectorAll('section')].map(e => e.id)") == [
            *("unresolved", "totals", "jobs", "by-namespace", "by-queue", "by-cluster", "by-reason"),
            *("verification", "other-records"),
        ]
        assert await page.get_texts("#unresolved [data-event]") == ["quota_stranded", "held"]
        totals = ["2", "3", "1", "1", "1", "43ms", "2h", "8.5", "4", "1.1", "<0.1"]
        assert await page.get_texts("#totals dd") == [*totals, "16", "8", "32.0", "16.0"]
        assert await page.get_texts("#chart rect") == ["Jan 04 10:00: 2 rejected", "Jan 04 13:00: 1 orphaned"]
        assert await page.get_texts("#by-cluster table:first-of-type td:first-child") == [
            "worker2",
            "worker1",
        ]
        assert await page.get_texts("#by-reason table:first-of-type td:first-child") == [
            "rejected",
            "orphaned",
        ]
        assert "29 records in 3 streams: no break" in (await page.get_texts("#verification p"))[0]
        assert await page.get_texts(VISIBLE_JOBS) == ["ml/eval", "ci/lint", "ml/tune", "ml/train"]
        assert await page.get_texts("summary [data-event]") == [
            "quota_stranded",
            "deleted",
            "spared",
            "deleted",
        ]
        assert len(await page.get_texts(".timeline .row")) == len(LINES)
        await page.type_search("Deleted job-train")
        assert await page.get_texts(VISIBLE_JOBS) == ["ml/train"]
        assert await page.get_texts("#jobs > ol > li:not([hidden]) .timeline [data-event]") == [
            *("rejection", "intent", "intent", "deleted", "deleted", "intent", "absent", "quota_released")
        ]
        await page.type_search("no such thing")
        assert await page.get_texts("#matches") == ["No job matches"]


async def test_nothing_overflows_at_800_pixels(browser, tmp_path):
    fields = create_mirror(job="j" * 250, cluster="w" * 63, evidence="e" * 900, command="mkgc " + "c" * 300)
    fields["requests"] = {"cpu": "123456", "nvidia.com/gpu": "12345"}
    fields["object"]["namespace"] = "n" * 63
    log = (
        Stream()
        .add(10**7, "deleted", fields)
        .add(10**7, "held", create_mirror(run=2) | {"evidence": "x" * 900})
    )
    log.add(10**7, "anomaly", fields | {"object": fields["object"] | {"uid": "2"}})
    async with open_report(browser, tmp_path, FIXTURE, log.save(tmp_path)) as page:
        await page.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
        elements = "[...document.querySelectorAll('body *')]"
        overflowing = f"{elements}.filter(e => e.getBoundingClientRect().right > 785).map(e => e.outerHTML)"
        assert await page.evaluate(overflowing) == []


async def test_the_chart_of_a_dry_run_shows_what_would_be_deleted(browser, tmp_path):
    async with open_report(browser, tmp_path, FIXTURE, "--event", "would_delete") as page:
        assert "a dry run would have deleted" in (await page.get_texts("#chart-title"))[0]
        assert await page.get_texts("#chart rect") == ["11:00:00: 1 rejected"]
        assert await page.get_texts("#by-namespace td") == ["ml", "1", "16", "8", "32.0", "16.0"]


async def test_a_tenants_text_stays_text_in_the_report(browser, tmp_path):
    markup = '"><img src=x>'
    fields = create_mirror(
        job=markup, cluster=MALICIOUS_TEXT, reason=markup, evidence=MALICIOUS_TEXT, command=markup
    )
    log = (
        Stream(f"{markup}/A")
        .add(0, "deleted", fields)
        .add(1, "held", create_mirror(run=2, command=MALICIOUS_TEXT))
    )
    async with open_report(browser, tmp_path, log.save(tmp_path)) as page:
        state = await page.evaluate("[document.title, document.scripts.length, document.images.length]")
        assert state == ["mkgc audit report", 1, 0]
        assert '</td><script>document.title="run"</script>' in (await page.get_texts(".timeline p"))[0]


async def test_the_report_of_a_long_log_counts_everything_and_states_its_omissions(browser, tmp_path):
    stream = Stream().add(0, "stuck", create_mirror(job="oldest"))
    for index in range(MAX_WORKLOADS + 500):
        stream.add(
            index * 9000 + 1, "deleted", create_mirror(job=f"job{index}x", cluster=f"worker{index % 60}")
        )
    async with open_report(browser, tmp_path, stream.save(tmp_path)) as page:
        assert (await page.get_texts("#totals dd"))[1] == "1,500"
        assert await page.get_texts("#unresolved strong") == ["ml/oldest"]
        assert "omit the oldest 500 Workloads" in (await page.get_texts("#omitted"))[0]
        assert "omits 10 rows" in (await page.get_texts("#by-cluster .note"))[0]
        assert len(await page.get_texts(VISIBLE_JOBS)) == 15
        await page.evaluate("document.querySelector('#jobs button').click()")
        assert await page.get_texts("#matches") == ["Showing 115 of 1,001"]
        await page.type_search("job500x")
        assert await page.get_texts(VISIBLE_JOBS) == ["ml/job500x"]


def test_the_report_states_filters_and_damage(tmp_path):
    log = write_lines(tmp_path / "log", [*LINES[:5], *LINES[6:], LINES[0][:30]])
    page = run_audit(log, "--job", "nothing", "-o", "html").stdout
    assert "Only the records that match --job nothing." in page
    assert "1 damaged record could not be read." in page
    assert "Nothing was collected." in page
    assert "Verification: 1 break" in page


def test_a_long_timeline_keeps_its_newest_records(tmp_path):
    stream = Stream()
    for index in range(MAX_TIMELINE_RECORDS + 3):
        stream.add(index, "failed", create_mirror(error=f"error {index}."))
    page = run_audit(stream.save(tmp_path), "-o", "html").stdout
    assert ("3 earlier records omitted" in page, "error 2." in page, "error 3." in page) == (
        True,
        False,
        True,
    )


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("intent failed", ["failed"]),
        ("failed deleted", []),
        ("deleted failed", []),
        ("failed terminating stuck", ["stuck"]),
        ("held would_delete", ["held"]),
        ("held intent spared", []),
        ("quota_stranded quota_intent quota_released", []),
        ("quota_intent quota_failed", ["quota_failed"]),
        ("anomaly held", ["anomaly", "held"]),
        ("anomaly quota_released", []),
        ("worker_down", ["worker_down"]),
        ("worker_down worker_up", []),
    ],
)
def test_a_problem_is_unresolved_until_a_later_record_resolves_it(events, expected, tmp_path):
    for index, event in enumerate(events.split()):
        fields = {"cluster": "worker1"} if event.startswith("worker") else create_mirror()
        Stream(f"mkgc-0/S{index}").add(index, event, fields).save(tmp_path)
    section = run_audit(tmp_path, "-o", "html").stdout.split("<section")[1]
    assert re.findall(r'data-event="(\w+)"', section) == expected
