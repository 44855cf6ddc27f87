"""Browser tests of the leaderboard and the MLflow UI."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stagebench as sb
from published import build_report_text
from stagebench.storage import recent_views, view
from support import STAGEBENCH, find_free_port, is_port_listening, run_cli_in_process, wait_until

CHROMIUM = shutil.which("chromium")
OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")


@pytest.fixture
def page_factory():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_ARGUMENTS)

        def create_page(width, **options):
            page = browser.new_page(viewport={"width": width, "height": 900}, **options)
            page.context.route(
                lambda url: url.startswith("http") and "//127.0.0.1:" not in url,
                lambda route: route.abort(),
            )
            return page

        yield create_page


@contextlib.contextmanager
def serve_ui(*options):
    """Run `stagebench ui` and yield the leaderboard and MLflow URLs from its stdout."""
    command = [*STAGEBENCH, "ui", "--port=0", *options]
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipe_options) as server:
        try:
            leaderboard_url, mlflow_url = (
                server.stdout.readline().strip(),
                server.stdout.readline().split()[1],
            )
            yield leaderboard_url, mlflow_url
        finally:
            server.terminate()
        assert server.stdout.read() == ""
    wait_until(lambda: not is_port_listening(int(leaderboard_url.split(":")[2].split("/")[0])))


def run_synthetic_study(study_name, gain, **options):
    def make_arm(gain):
        return lambda config, seed: (0, random.Random(f"{gain}{seed}").random() + 1 - gain)

    return sb.versus(
        make_arm(0), make_arm(gain), better="lower", name=study_name, quiet=True, **options
    )


def is_in_viewport(page, selector):
    viewport_width = page.viewport_size["width"]
    bounding_boxes = [element.bounding_box() for element in page.locator(selector).all()]
    return bounding_boxes and all(
        box["x"] >= 0 and box["x"] + box["width"] <= viewport_width for box in bounding_boxes
    )


def test_live_leaderboard_and_mlflow_ui_show_studies(populated_store, page_factory, write_file):
    """Test both UIs on a store that was moved after creation."""
    from playwright.sync_api import expect

    run_cli_in_process("import", write_file("realnvp.txt", build_report_text("realnvp")))
    registry = sb.Registry()
    native_studies = registry.studies(imported=False)
    study = registry.study(native_studies[native_studies.idea == "realnvp"].index[0])
    # Only the moved store contains `marked_html`, so the page cannot come from the original.
    marked_html = study.html.replace("Audit<", "Audit here<").encode()
    study.store.files.write_files(study.run, {"report.html": marked_html})
    with serve_ui() as (leaderboard_url, mlflow_url):
        assert leaderboard_url.startswith("http://127.0.0.1:")
        page = page_factory(1280)
        page.goto(leaderboard_url)
        name_links, effect_cells = page.locator(".study .name > a"), page.locator(".study .effect")
        assert {"realnvp (imported)", "realnvp (quick)"} < set(name_links.all_inner_texts())
        assert all(
            is_in_viewport(page, f".study .{css_class}")
            for css_class in ("verdict", "interval", "bar")
        )
        assert page.locator(".study").first.get_by_text("mse, lower is better").is_visible()

        page.get_by_role("link", name="Effect").click()
        displayed_effects = [
            float(re.sub("[,%]", "", effect_text)) for effect_text in effect_cells.all_inner_texts()
        ]
        assert displayed_effects == pytest.approx(sorted(registry.studies().effect_pct), rel=0.01)
        page.get_by_label("Find").fill("realnvp")
        page.get_by_role("button", name="Filter").click()
        expect(name_links).to_have_text(["realnvp (quick)", "realnvp (imported)"])
        table_text = page.locator("#board").inner_text()
        page.reload()
        assert page.locator("#board").inner_text() == table_text
        name_links.first.click()
        expect(page.get_by_text(study.record.verdict)).to_be_visible()
        images_loaded = page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)")
        assert images_loaded == [True] * 6
        page.go_back()
        assert page.locator("#board").inner_text() == table_text

        page.goto(leaderboard_url)
        blocking_option = "--idea=sh -c 'while [ ! -e stop ]; do sleep .1; done; exit 7' {seed}"
        arguments = (
            "versus",
            "--baseline=echo t={seed}",
            blocking_option,
            "--test=t",
            "--better=lower",
        )
        with subprocess.Popen([*STAGEBENCH, *arguments, "--name=slow"]):
            try:
                expect(page.locator(".unfinished")).to_contain_text("running")
            finally:
                Path("stop").touch()
        expect(page.locator(".unfinished")).to_contain_text(
            re.compile("failed.*exited with 7", re.S)
        )

        browse_mlflow(page_factory(1900), mlflow_url, registry, study)


def browse_mlflow(page, mlflow_url, registry, study):
    from playwright.sync_api import expect

    def read_column(page, column_id):
        cells = page.locator(f'[role=gridcell][col-id="{column_id}"]')
        expect(cells.first).to_be_visible()
        indexed_texts = cells.evaluate_all(
            "all => all.map(c => [+c.parentNode.ariaRowIndex, c.innerText])"
        )
        return [text for _, text in sorted(indexed_texts)]

    def follow_link(link_text):
        with page.expect_popup() as popup:
            page.get_by_role("link", name=link_text, exact=True).click()
        return popup.value

    page.goto(mlflow_url)
    assert read_column(page, "tags.`verdict`") == ["failed", *registry.studies().verdict[::-1]]
    expect(page.get_by_text("stagebench ui").first).to_be_attached()
    page.get_by_role("link", name=study.run.info.run_name).click()
    expect(follow_link("Report").frame_locator("iframe").get_by_text("Audit here")).to_be_attached()

    trainings_page = follow_link("Trainings")
    roles = read_column(trainings_page, f"tags.`study.{study.id}`")
    assert roles[:9] == ["chosen baseline"] * 8 + ["chosen idea"]
    bench_report = study.record.bench_report
    assert read_column(trainings_page, "params.`lr`")[0] == str(
        bench_report.baseline.best_cfg["lr"]
    )
    assert (
        float(read_column(trainings_page, "metrics.`test_mse`")[0])
        in bench_report.baseline.full.per_seed
    )
    expect(
        trainings_page.get_by_text(f"{len(registry.trainings(study.id))} matching")
    ).to_be_visible()

    # Delete the saved view, to simulate its eviction by newer studies.
    study.store.client.delete_experiment_tag(
        study.store.get_experiment_id("trainings"), view.format_trainings_tag(study.id)
    )
    study.store.refresh_experiments()
    trainings_page.goto("about:blank")
    trainings_page.goto(
        mlflow_url.partition("#")[0]
        + re.search(r"Trainings]\((.*)\)", study.build_description())[1]
    )
    expect(
        trainings_page.get_by_text(f"{len(registry.trainings(study.id))} matching")
    ).to_be_visible()
    assert " confirm " in trainings_page.get_by_role("link", name=" seed ").first.inner_text()

    run_ids_json = json.dumps(
        [registry.study(study_id).run.info.run_id for study_id in registry.studies().index[:3]]
    )
    page.goto(f'{mlflow_url.partition("#")[0]}#/compare-runs?runs={run_ids_json}&experiments=["1"]')
    for expected_label in ("effect_pct_low", "idea_mean", "ci_level", "preset"):
        expect(page.get_by_text(expected_label, exact=True).first).to_be_attached()


def test_only_latest_studies_keep_trainings_view(monkeypatch):
    monkeypatch.setattr(recent_views, "MAX_VIEWS", 2)
    first_study = run_synthetic_study("first", 1, seeds=2)
    client, experiment_id = (
        first_study.store.client,
        first_study.store.get_experiment_id("trainings"),
    )
    client.set_experiment_tag(experiment_id, "mlflow.sharedViewState.custom", "{}")
    later_studies = [
        run_synthetic_study(study_name, 1, seeds=2) for study_name in ("second", "third")
    ]
    view_tags = {
        key for key in client.get_experiment(experiment_id).tags if "sharedViewState" in key
    }
    assert view_tags == {
        "mlflow.sharedViewState.custom",
        *(view.format_trainings_tag(study.id) for study in later_studies),
    }
    descriptions = [
        study.reload_entry().run.data.tags["mlflow.note.content"]
        for study in (first_study, *later_studies)
    ]
    assert ["viewStateShareKey" in description for description in descriptions] == [
        False,
        True,
        True,
    ]


def test_ui_links_to_remote_store_without_credentials(page_factory, tmp_path):
    from playwright.sync_api import expect

    port = find_free_port()
    uri, store_uri = f"http://127.0.0.1:{port}", f"sqlite:///{tmp_path}/team.db"
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(
        [*command, f"--backend-store-uri={store_uri}"], env=environment
    ) as server:
        try:
            wait_until(lambda: is_port_listening(port))
            study = run_synthetic_study("far", 1, seeds=6, tracking_uri=uri)
            with serve_ui(f"--tracking-uri=http://me:hunter22@127.0.0.1:{port}") as (
                leaderboard_url,
                mlflow_url,
            ):
                page = page_factory(1280)
                page.goto(leaderboard_url)
                assert mlflow_url.startswith(uri)
                assert "hunter22" not in page.content()
                page.get_by_role("link", name="far").click()
                expect(page.get_by_text(study.record.verdict)).to_be_visible()
                page.go_back()
                page.get_by_role("link", name="MLflow", exact=True).click()
                expect(page.get_by_text("far: helps").first).to_be_visible()
                assert page.url.startswith(uri)
        finally:
            server.terminate()


def test_static_leaderboard_is_legible_on_mobile_in_dark_mode(populated_store, page_factory):
    run_synthetic_study("few", 1, seeds=4)
    run_cli_in_process("report", "-o", "board.html")
    page = page_factory(390, color_scheme="dark")
    page.goto(Path("board.html").absolute().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert all(
        is_in_viewport(page, f".study .{css_class}") for css_class in ("verdict", "effect", "bar")
    )
    style_script = (
        "all => all.map(e => getComputedStyle(e)).map(s => [parseFloat(s.fontSize), s.color])"
    )
    for font_size, css_color in page.locator("#board td, #board small, #board a").evaluate_all(
        style_script
    ):
        assert font_size >= 12
        assert max(map(int, re.findall(r"\d+", css_color))) > 150
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 20, 26)"
    assert all(
        "% CI" in interval_text
        for interval_text in page.locator(".study .interval").all_inner_texts()
    )
    small_study_row = page.locator(".study", has_text="few")
    assert small_study_row.locator(".unbounded").count() == page.locator(".unbounded").count() == 1
    small_study_row.get_by_role("link").click()
    time.sleep(0.1)
    assert "the interval is unbounded" in page.locator("section:target").inner_text()
