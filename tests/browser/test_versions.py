"""What earlier releases saved, opened in JupyterLab with no kernel."""

import gzip
import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import jitlab
from jitlab.core.report.files import VERSION

FIXTURES = Path(__file__).parents[1] / "files/formats"
SAVED = ["version-1.json", "version-1.ipynb"]
TWO_LATER_VERSIONS = """
    from jitlab.core.report import files

    files.MIGRATIONS[files.VERSION] = lambda old: old.update(title="once")
    files.MIGRATIONS[files.VERSION + 1] = lambda old: old.update(title=old["title"] + " more")
    files.VERSION += 2
"""


def fixture(name):
    return gzip.decompress((FIXTURES / f"{name}.gz").read_bytes()).decode()


def opened(lab, name, text):
    """The inspector of a file."""
    (lab.server.root / name).write_text(text, encoding="utf-8")
    (lab.server.root / "start.txt").touch()
    lab.visit("start.txt")
    expect(lab.page.locator(".jp-FileEditor")).to_be_visible()
    lab.command("application:close-all")
    lab.open_with_no_kernel(name)
    inspector = lab.page.locator("jitlab-inspector:visible")
    expect(inspector.locator("h2")).to_be_attached()
    assert lab.page.evaluate("[...jupyterapp.serviceManager.kernels.running()]") == []
    return inspector


@pytest.fixture(scope="module")
def lab(start_lab):
    return start_lab()


@pytest.mark.parametrize("name", SAVED)
def test_the_first_release_opens_with_its_measurements(lab, name):
    inspector = opened(lab, name, fixture(name))
    report = jitlab.load(FIXTURES / "version-1.json.gz")
    expect(inspector.locator(".box.operation").first).to_be_attached()
    expect(inspector.locator(".facts")).to_contain_text(f"{len(report.graphs)} graphs")
    inspector.get_by_role("tab", name="Timing").click()
    results = [*report.benches, *report.profiles, *report.checks]
    headlines = [repr(result).splitlines()[0].replace("`", "") for result in results]
    expect(inspector.locator(".result[aria-label] h3")).to_have_text(headlines)
    expect(inspector.get_by_role("region", name="Benchmark")).to_contain_text("0.43 to 0.60")
    expect(inspector.locator(".chart .trace").first).to_be_attached()


@pytest.mark.parametrize(
    ("version", "message"),
    [(VERSION + 1, "reads up to version .* Upgrade jitlab"), ("<b>", "format version is '<b>'")],
)
def test_a_version_that_cannot_be_read_is_named(lab, version, message):
    text = json.dumps({"format": "jitlab-report", "version": version})
    expect(opened(lab, "odd.json", text).locator(".notice")).to_have_text(
        re.compile(f"odd.json .*{message}")
    )


def test_the_server_reads_for_nobody_who_has_not_logged_in(lab, browser):
    stranger = browser.new_context()
    reply = stranger.request.post(f"{lab.server.url}jitlab/content?name=x", data="{}")
    assert reply.status == 403
    stranger.close()


def test_files_and_outputs_take_pythons_migrations(start_lab):
    lab = start_lab(settings=TWO_LATER_VERSIONS)
    for name in SAVED:
        expect(opened(lab, name, fixture(name)).locator("h2")).to_have_text("once more")


def test_without_the_server_extension_it_says_what_is_missing(start_lab):
    off = "c.ServerApp.jpserver_extensions = {'jitlab.widgets.server': False}"
    lab, name = start_lab(settings=off), f"version-{VERSION}.json"
    inspector = opened(lab, name, fixture(name))
    expect(inspector.locator(".box.operation").first).to_be_attached()
    inspector.get_by_role("tab", name="Timing").click()
    expect(inspector.locator(".notice")).to_contain_text("needs jitlab's server extension")
    lab.page.problems[:] = [each for each in lab.page.problems if "jitlab/content" not in each]
