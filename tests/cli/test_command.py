import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import pytest

from metarank_cli.main import main
from metarank_cli.terminal import progress_bars
from tests.support import METARANK, TINY_ZOO, wait_until, write_shapes

HOSTILE = ("<script>alert(1)", "=1+1", "[red]\x1b[2J")


@pytest.fixture
def run(monkeypatch, capsys, store):
    """Runs the command in this process, and gives what it printed."""

    def command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["metarank", *map(str, arguments), "--store", store.url])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else json.loads(printed.out) if "--json" in arguments else printed.out

    return command


def modules_loaded_by(*arguments):
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "metarank_cli", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    return set(re.findall(r"\| +(\w+)", trace.stderr))


def test_help_status_and_a_repeated_answer_load_no_heavy_library(run, shapes, tiny_zoo, store):
    run("recommend", shapes, "--models", tiny_zoo)
    for arguments in ["--help"], ["status"], ["recommend", shapes, "--models", tiny_zoo, "--store", store.url]:
        loaded = modules_loaded_by(*arguments)
        assert "metarank_core" in loaded
        assert not loaded & {"torch", "timm", "prefect", "dask"}
        assert arguments == ["status"] or not loaded & {"numpy", "pandas"}


def test_json_has_the_documented_keys(run, shapes, tiny_zoo, tmp_path):
    answer = run("recommend", shapes, "--models", tiny_zoo, "--json")
    assert answer["models"][0].keys() >= {"name", "expected_accuracy", "low", "high"}
    assert (answer["method"], answer["failed"]) == ("fused", [])
    assert answer["metarank"]["metric"] in answer["metarank"]["metrics"]

    health = run("inspect", shapes, "--json")
    assert (health["classes"], health["skipped"], type(health["warnings"])) == (["disc", "square", "stripes"], [], list)
    assert health["splits"]["test"] == {"disc": 6, "square": 6, "stripes": 6}
    assert run("register", shapes, "--name", "mine", "--json")["name"] == "mine"
    plan = run("refresh", "--dry-run", "--models", tiny_zoo, "--json")
    assert [(work["dataset"], work["model"]) for work in plan["work"]] == [("mine", "mobilenet"), ("mine", "resnet")]
    assert plan["seconds"] > 0

    rows = [f"d{dataset},m{model},{50 + 5 * model + dataset}" for dataset in range(4) for model in range(3)]
    (tmp_path / "past.csv").write_text("\n".join(["dataset,model,accuracy", *rows]))
    assert (
        run("import", "--accuracies", tmp_path / "past.csv", "--json").items() >= {"datasets": 4, "models": 3}.items()
    )
    static = run("backtest", "--no-starter", "--json")["methods"]["static"]
    assert (static["tau"], static["regret"]) == (pytest.approx(1), 0)
    assert "Regret left after" in run("backtest", "--no-starter")

    assert run("rollback", 1, "--json") == {"snapshot": 3, "restored": 1}
    assert [snapshot["datasets"] for snapshot in run("snapshots", "--json")["snapshots"]] == [1, 5, 1]
    assert run("status", "--json").items() >= {"datasets": 1, "pairs_done": 0, "pairs_failed": 0, "snapshot": 3}.items()


def test_models_lists_size_licence_and_history(run):
    listed = run("models", "resnet18.a[12]*", "--json")["models"]
    assert [(model["parameters"], model["licence"], model["history"]) for model in listed] == [
        (11_689_512, "apache-2.0", 22),
        (11_689_512, "apache-2.0", 0),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recommend", "nowhere"], "does not exist"),
        (["recommend", "nowhere", "--max-params", "ten"], "10M"),
        (["recommend", "nowhere", "--report", "no/such/report.html"], "folder no/such"),
        (["register", "nowhere"], "does not exist"),
        (["refresh", "--models", "resnet81"], "Did you mean"),
        (["import", "--accuracies", "nowhere.csv"], "cannot be read"),
        (["backtest", "--no-starter"], "histor"),
        (["rollback", "3"], "no snapshot 3"),
        (["remove", "birds"], "no dataset named"),
    ],
)
def test_a_mistake_exits_with_2_and_writes_nothing(run, store, arguments, message):
    assert message in run(*arguments, status=2)
    assert not Path(store.url).exists()


def test_only_an_earlier_report_is_replaced_and_that_is_checked_first(run, shapes, tiny_zoo, tmp_path, store):
    archive = Path(shutil.make_archive(tmp_path / "photos", "zip", shapes))
    before = archive.read_bytes()
    assert "not a report" in run("recommend", archive, "--models", tiny_zoo, "--report", archive, status=2)
    assert (archive.read_bytes(), Path(store.url).exists()) == (before, False)
    for _ in range(2):
        screen = run("recommend", archive, "--models", tiny_zoo, "--max-params", "5M", "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert screen.startswith("Use mobilenet")
    assert "your limit" in page
    first_screen = page[page.index("<header>") : page.index("</header>")]
    assert not re.search("tau|metric|interval|in ten|snapshot", screen + first_screen, re.IGNORECASE)


def test_help_shows_flags_without_a_type(run):
    assert "--json" in (shown := run("recommend", "--help"))
    assert "bool" not in shown


def test_progress_in_a_file_is_plain_lines(capsys):
    with progress_bars() as progress:
        progress("Reading", 0, 5)
        assert capsys.readouterr().err == "Reading: 0 of 5\n"


def test_names_stay_text_everywhere(run, tmp_path, store):
    data = write_shapes(tmp_path / "<script>", classes=HOSTILE)
    for name in ("<script>.png", os.fsdecode(b"latin-\xe9.png")):
        (data / "train" / "=1+1" / name).write_bytes(b"")
    (tmp_path / "zoo.toml").write_text(TINY_ZOO.replace('"mobilenet"', '"<script>"').replace('"resnet"', '"../x"'))
    page = tmp_path / "report.html"
    screen = run("recommend", data, "--models", tmp_path / "zoo.toml", "--report", page) + run("inspect", data)
    assert "\x1b" not in screen
    assert all(name in screen for name in ("<script>", "../x", "=1+1", "[red]\\x1b[2J"))

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(page.read_text())
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) >= 12
    assert all(source.startswith("data:image/jpeg") for source in sources)
    assert {"<script>alert(1)", "=1+1", "../x", "train/=1+1/<script>.png"} <= set(texts)

    run("register", data, "--name", "../x")
    (tmp_path / "past.csv").write_text("dataset,model,accuracy\n=1+1,@m,50\n../x,<script>,60\n")
    run("import", "--accuracies", tmp_path / "past.csv")
    run("export", tmp_path / "tables", "--no-starter")
    with (tmp_path / "tables" / "accuracies.csv").open(encoding="utf-8-sig") as file:
        assert {(row["dataset"], row["model"]) for row in csv.DictReader(file)} == {
            ("'=1+1", "'@m"),
            ("../x", "<script>"),
        }
    assert all(re.fullmatch(r"[\w/-]+(\.\w+)+", path) for path in store.list(""))
    assert not (tmp_path / "x").exists()


def test_ctrl_c_keeps_finished_work(run, shapes, tiny_zoo, store, tmp_path):
    arguments = ["recommend", shapes, "--models", tiny_zoo]
    # In the background, a shell has its children ignore SIGINT.
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    endless = [METARANK, *map(str, arguments), "--store", store.url, "--verify", "1", "--steps", "9999"]
    with subprocess.Popen(endless, stderr=subprocess.PIPE, text=True, cwd=tmp_path, preexec_fn=hear) as process:
        wait_until(
            lambda: sum(path.endswith(".json") for path in store.list("cache/scores")) == 2, "both models' scores"
        )
        process.send_signal(signal.SIGINT)
        try:
            _, errors = process.communicate(timeout=20)
        except subprocess.TimeoutExpired:  # a library that is being imported can swallow it, so a user presses again
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate()
        assert "Traceback" not in errors
    assert process.returncode == 130
    kept = store.list("cache/features")
    assert len(run(*arguments, "--json")["models"]) == 2
    assert store.list("cache/features").items() >= kept.items()


def test_the_shell_can_complete_commands():
    request = {"_METARANK_COMPLETE": "complete_bash", "COMP_WORDS": "metarank rec", "COMP_CWORD": "1"}
    assert subprocess.check_output([METARANK], env=os.environ | request, text=True).split() == ["recommend"]
