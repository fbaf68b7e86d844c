"""The page as a reader meets it: in a real browser, offline."""

import csv
import json
import math
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from analysis.memory_run import experiment, trial

import tunefork
from tunefork import plots, tune
from tunefork.tune.schedulers import ASHAScheduler

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)
HOSTILE = [
    "</script><script>window.hit=1</script><!--",
    "<img src=x onerror=window.hit=1>",
    '<a href="x">a</a>',
    "=1+1",
    "$x$ %{y} &lt;",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = (os.environ.get("TUNEFORK_CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, (shutil.which(name) for name in names if name)), None)
    if executable is None:
        pytest.skip("needs Chromium, on PATH or in TUNEFORK_CHROMIUM")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=executable, args=FLAGS.split())
        yield launched
        launched.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Open a run's page, and fail if it logs an error, asks for anything or is wider than the screen."""

    @contextmanager
    def open_page(run, width=1100, **options):
        file = plots.report(run, tmp_path / "report.html", **options)
        with browser.new_context(offline=True, viewport={"width": width, "height": 900}) as context:
            page, faults, requests = context.new_page(), [], []
            page.set_default_timeout(120_000)
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda request: requests.append(request.url))
            page.goto(file.as_uri())
            page.wait_for_selector("body[data-drawn]")
            yield page
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (faults, requests) == ([], [file.as_uri()])

    return open_page


def column(page, name):
    place = page.locator("#trial-table th").all_text_contents().index(name) + 1
    return page.locator(f"#trial-table tr.trial td:nth-child({place})").all_text_contents()


def downloaded(page, name):
    with page.expect_download() as download:
        page.click(f'[data-download="{name}"]')
    with open(download.value.path(), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_an_asha_run_shows_the_analysis_and_answers_to_the_reader(opened, tmp_path):
    def train(config):
        if config["lr"] == 1e-5:
            raise ValueError("too small")
        for step in range(1, 9):
            tune.report(
                {"loss": 1e9 if config["lr"] == 1 else 1 / step + abs(math.log10(config["lr"]) + 2.1)}
            )

    results = tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([1e-3, 1e-2, 1e-1, 1, 1e-4, 1e-5])},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            scheduler=ASHAScheduler(max_t=8, grace_period=2),
            max_concurrent_trials=1,
        ),
        run_config=tune.RunConfig(name="asha", storage_path=str(tmp_path), verbose=0),
    ).fit()
    run = tunefork.load(results.experiment_path)
    best = run.best()
    with opened(results) as page:
        assert page.inner_text("#score") == f"{best.value:.6g}" == "0.225"
        assert f"{best.trial_id}, at step 8" in page.inner_text("#winner")
        assert json.loads(page.text_content("#whole-config")) == best.config
        assert page.locator(".finding .message").all_text_contents() == [f.message for f in run.diagnose()]

        assert column(page, "lr") == ["0.01", "0.001", "0.1", "0.0001", "1", "1e-05"]
        page.click("#trial-table th button:text-is('lr')")
        assert column(page, "lr") == ["1e-05", "0.0001", "0.001", "0.01", "0.1", "1"]
        page.click("#trial-table th button:text-is('loss')", click_count=2)
        assert column(page, "loss")[::5] == ["1e+09", ""]
        page.fill("#filter", "lr >= 0.01 stopped")
        assert column(page, "lr") == ["1", "0.1"]
        page.fill("#filter", "")
        page.select_option("#status", "failed")
        page.click("tr.reason summary")
        assert page.inner_text("tr.reason pre") == run.trials[-1].error
        scores = {
            row["trial_id"]: float(row["loss"]) for row in downloaded(page, "trials.csv") if row["loss"]
        }
        assert scores == {t.trial_id: t.rows()[-1]["loss"] for t in run.trials if t.rows()}

        page.locator("#parameters .plot").scroll_into_view_if_needed()
        page.locator("#parameters .scatterlayer .point").last.hover(force=True)
        assert page.text_content("#parameters .hovertext") == f"{best.trial_id}loss = 0.225lr = 0.01"
        top = "document.querySelector('#learning-curves .plot').layout.yaxis.range[1]"
        assert page.evaluate(top) < 5
        page.locator("#learning-curves .nsewdrag").dblclick(force=True)
        # The page's policy forbids `eval`, which a bare expression would need.
        page.wait_for_function(f"() => {top} > 1e8")


def test_repeats_show_the_ranking_on_a_narrow_screen(opened):
    finals = {0.1: [0.5, 0.7, 0.6], 0.2: [0.3, 0.9, 1.2]}
    run = experiment(
        *(trial([2, last], {"lr": lr, "seed": seed}) for lr in finals for seed, last in enumerate(finals[lr]))
    )
    with opened(run, width=390) as page:
        assert "may have won by luck. Over repeats the winner is lr=0.1" in page.inner_text("#sureness")
        assert run.rank().verdict in page.inner_text("#sureness")
        first = page.locator("#ranking tbody tr:first-child td").all_text_contents()
        assert first == ["1", "lr=0.1", "0.6", "0.3516 to 0.8484", "3"]
        assert "1. lr=0.1 (n=3)" in page.locator("#mean-curves .legendtext").all_text_contents()
        means = [float(row["loss_mean"]) for row in downloaded(page, "mean-curves.csv")]
        assert means == list(run.mean_curves()["loss_mean"])


def test_names_values_and_tracebacks_stay_text(opened):
    metric, key = "=<b>m</b>", "@<i>k</i>"
    trials = [
        trial([{metric: 2 + number}, {metric: 1 + number + seed / 2}], {key: text, "n": number, "seed": seed})
        for number, text in enumerate(HOSTILE)
        for seed in (0, 1)
    ]
    trials.append(trial([], {key: "\ud800", "n": 9, "seed": 0}, "ERROR", error="\n".join(HOSTILE[::-1])))
    run = experiment(*trials, metric=metric)
    run.record.path, trials[0].trial_id = Path(HOSTILE[1]), "-<b>t</b>"
    with opened(run) as page:
        page.locator("#parameters .scatterlayer .point").last.hover(force=True)
        assert page.text_content("#parameters .hovertext").startswith(f"-<b>t</b>{metric} = 1")
        assert page.evaluate("window.hit") is None
        assert page.locator("main :is(script, img, b, i), .plot svg a, tspan[style*=bold]").count() == 0
        assert page.inner_text("h1") == HOSTILE[1]
        assert page.inner_text("#config dd >> nth=0") == HOSTILE[0]
        assert set(HOSTILE) < set(column(page, key))
        assert page.text_content("tr.reason pre") == "\n".join(HOSTILE[::-1])
        labels = page.locator(".plot svg text").all_text_contents()
        assert {metric, key, "best: -<b>t</b>", *HOSTILE[2:]} <= set(labels)
        for name in ("trials.csv", "curves.csv", "mean-curves.csv"):
            cells = [cell for row in downloaded(page, name) for cell in (*row, *row.values())]
            assert any(cell.startswith("'=") for cell in cells)
            assert not [cell for cell in cells if cell.startswith(("=", "+", "-<", "@"))]


@pytest.mark.parametrize(
    ("trials", "words"),
    [
        ([], "holds no trials"),
        ([trial([], status="ERROR", error="ValueError: boom")], "all of them (1) failed"),
        ([trial([math.nan] * 2), trial([math.nan])], "All values of 'loss' are NaN"),
    ],
)
def test_a_run_with_no_winner_says_why(opened, trials, words):
    with opened(experiment(*trials), width=390) as page:
        assert words in page.inner_text("#no-answer")
        assert page.locator("tr.trial").count() == len(trials)
        assert page.locator("#score, .plot").count() == 0


def test_a_pbt_run_of_ray_shows_the_true_schedule(opened, shared):
    folder = shared / "ray-runs" / "pbt-2.61-async-s0" / "experiment"
    segments = tunefork.load(folder).schedule(metric="valid_acc", mode="max").segments
    with opened(folder, metric="valid_acc", mode="max") as page:
        shown = [row.split("\t")[:2] for row in page.locator("#segments tbody tr").all_inner_texts()]
        assert shown == [[f"{s.first_step}–{s.last_step}", s.trial_id] for s in segments]
        assert "the winner's ancestry" in page.locator("#family-tree .legendtext").all_text_contents()
