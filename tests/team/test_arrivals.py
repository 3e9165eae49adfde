"""What the watcher notices and what becomes of it, without Prefect."""

import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

from metarank_core.errors import InputError
from metarank_core.jobs.history.curate import remove
from metarank_core.jobs.inbox.arrivals import Watcher, admit, answer_job, list_inbox
from metarank_core.jobs.inbox.attempts import (
    MAX_ATTEMPTS,
    Job,
    RetryableError,
    attempt,
    claim_attempt,
    read_problem,
)
from metarank_core.metadb.keys import selector_path
from metarank_core.metadb.register import register
from metarank_core.metadb.selectors import selector_key
from metarank_core.metadb.snapshots import commit, current_snapshot
from metarank_core.metadb.store import Store, StoreError
from metarank_core.settings import load_settings
from tests.support import write_shapes

SETTLE = 60


class Team:
    """A store with a watcher whose clock the test moves."""

    def __init__(self, url):
        self.settings, self.store, self.now = load_settings(store=url, settle_seconds=SETTLE), Store(url), 0
        self.restart()

    def restart(self):
        self.watcher = Watcher(self.store, self.settings, clock=lambda: self.now)

    def look(self, after=0):
        self.now += after
        return self.watcher.look()

    def settled(self):
        self.look()
        return self.look(after=SETTLE)

    def take_in(self):
        arrivals = self.settled().arrivals
        for arrival in arrivals:
            with suppress(InputError), attempt(self.store, arrival.job, hopeless=(InputError,)):
                admit(self.settings, arrival)
        return [arrival.name for arrival in arrivals]

    def names(self):
        return [entry.name for entry in current_snapshot(self.store).catalogue.active()]

    def problems(self):
        problems = (json.loads(self.store.read(path)) for path in self.store.list("problems"))
        return {problem["name"]: problem["reason"] for problem in problems}


@pytest.fixture
def team(store):
    return Team(store.url)


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def any_team(request, store):
    return Team(store.url if request.param == "folder" else request.getfixturevalue("s3_url"))


@pytest.fixture(scope="module")
def archive(shapes, tmp_path_factory):
    return Path(shutil.make_archive(tmp_path_factory.mktemp("archive") / "shapes", "zip", shapes)).read_bytes()


def test_archives_parquet_files_and_folders_are_registered_once(any_team, archive, tmp_path):
    team = any_team
    team.store.write("inbox/packed.zip", archive)
    for file in write_shapes(tmp_path / "loose", train=4, test=0, seed=1).rglob("*.png"):
        team.store.upload(file, f"inbox/{file.relative_to(tmp_path)}")
    files = sorted(write_shapes(tmp_path / "rows", train=4, test=0, seed=2).rglob("*.png"))
    rows = [{"image": {"bytes": file.read_bytes(), "path": file.name}, "label": file.parent.name} for file in files]
    pd.DataFrame(rows).to_parquet(table := io.BytesIO())
    team.store.write("inbox/rows.parquet", table.getvalue())

    assert team.take_in() == ["loose", "packed.zip", "rows.parquet"]
    assert team.names() == ["loose", "packed", "rows"]
    team.restart()
    assert team.take_in() == []
    assert [entry.name for entry in team.look().unanswered] == team.names()


@pytest.mark.parametrize("modified", [0, 4e9], ids=["old", "future"])
def test_an_upload_waits_until_it_is_still_whatever_its_times_say(team, modified):
    def upload(path):
        team.store.write(f"inbox/slow/{path}", b"picture")
        os.utime(team.store.url_of(f"inbox/slow/{path}"), (modified, modified))

    for path in ("a/1.png", "a/2.png", "b/.1.png.Xr4s9c"):
        upload(path)
        assert not team.look(after=SETTLE).arrivals
        owed = team.look(after=SETTLE - 1)
        assert owed.settling and not owed.arrivals
    owed = team.look(after=1)
    assert [arrival.name for arrival in owed.arrivals] == ["slow"]
    assert not owed.settling


@pytest.mark.slow
def test_partial_uploads_clutter_and_folder_markers_are_not_arrivals(s3_url):
    store = Store(s3_url)
    for name in ("a.zip.part", "b.zip.crdownload", "c.tar._COPYING_", ".d.zip.Xr4s9c", "Thumbs.db", "e/.DS_Store"):
        store.write(f"inbox/{name}", b"bytes")
    store.filesystem.call_s3("put_object", Bucket="team", Key=f"{s3_url.rpartition('/')[2]}/inbox/empty/")
    assert list_inbox(store) == []


def test_bad_arrivals_are_explained_block_nothing_and_are_read_again_when_they_change(any_team, archive, tmp_path):
    team = any_team
    other = shutil.make_archive(tmp_path / "other", "gztar", write_shapes(tmp_path / "other", train=4, seed=4))
    team.store.write("inbox/a notes.txt", b"remember the milk")
    team.store.write("inbox/cut.zip", archive[: len(archive) // 2])
    team.store.write("inbox/stalled/cats/1.jpg.part", b"half")
    team.store.upload(other, "inbox/whole.tar.gz")
    team.take_in()
    problems = team.problems()
    assert team.names() == ["whole"]
    assert "not a dataset" in problems["a notes.txt"]
    assert "cut short" in problems["cut.zip"]
    assert "1.jpg.part has not finished" in problems["stalled"]
    assert team.take_in() == []

    team.store.write("inbox/cut.zip", archive)
    assert team.take_in() == ["cut.zip"]
    assert team.names() == ["cut", "whole"]
    assert team.problems().keys() == {"a notes.txt", "stalled"}


def test_a_removed_dataset_stays_removed_until_it_is_uploaded_anew(team, archive):
    team.store.write("inbox/shapes.zip", archive)
    team.take_in()
    remove(team.store, "shapes")
    team.restart()
    assert team.take_in() == team.names() == []
    team.store.write("inbox/shapes.zip", archive)
    team.take_in()
    assert team.names() == ["shapes"]


def test_overlapping_runs_make_one_snapshot(any_team, archive):
    team = any_team
    team.store.write("inbox/shapes.zip", archive)
    [arrival] = list_inbox(team.store)
    with ThreadPoolExecutor(3) as pool:
        assert {receipt.dataset for receipt in pool.map(admit, [team.settings] * 3, [arrival] * 3)} == {"shapes"}
    assert current_snapshot(team.store).number == 1


def test_a_problem_is_open_until_its_upload_is_repaired_or_deleted(team, archive):
    def open_problems():
        return sorted(read_problem(team.store, path).name for path in team.look().problems)

    for content in (b"wrong", b"wrong again"):
        team.store.write("inbox/repaired.zip", content)
        team.store.write("inbox/deleted.zip", content)
        team.take_in()
        assert open_problems() == ["deleted.zip", "repaired.zip"]
    team.store.delete("inbox/deleted.zip")
    team.store.write("inbox/repaired.zip", archive)
    assert open_problems() == ["repaired.zip"]
    team.take_in()
    assert open_problems() == []


def test_each_version_is_owed_an_answer_and_so_is_an_earlier_one_that_comes_back(team, shapes, tmp_path):
    register(team.store, shapes, "mine")
    [first] = team.look().unanswered
    team.store.write(answer_job(first).outcome_path, b"{}")
    assert not team.look().unanswered
    second = register(team.store, write_shapes(tmp_path / "more", seed=3), "mine")
    [owed] = team.look().unanswered
    assert owed.key == second.key

    os.utime(team.store.url_of(answer_job(first).outcome_path), (0, 0))
    team.store.write(answer_job(owed).outcome_path, b"{}")
    assert not team.look().unanswered
    register(team.store, shapes, "mine")
    assert [entry.key for entry in team.look().unanswered] == [first.key]


@pytest.mark.parametrize("name", ["<script>", "=1+1", "a [b]*", "{{ 7 }}", "größe"])
def test_names_stay_text(any_team, archive, name):
    any_team.store.write(f"inbox/{name}.zip", archive)
    any_team.take_in()
    assert any_team.names() == [name]


def test_a_name_cannot_choose_a_path():
    job = Job("../../x <script>", "key", "recommendations")
    assert (job.outcome_path, job.problem_path) == ("recommendations/x-script-key.json", "problems/x-script-key.json")


def test_a_transient_failure_is_tried_again_a_few_times_and_again_on_request(team, archive):
    team.store.write("inbox/shapes.zip", archive)
    for number in range(1, MAX_ATTEMPTS + 1):
        assert not team.problems()
        [arrival] = team.settled().arrivals
        expected = InputError if number == MAX_ATTEMPTS else RetryableError
        with pytest.raises(expected, match="hiccup"), attempt(team.store, arrival.job, hopeless=(InputError,)):
            raise StoreError("hiccup")
        team.restart()
    assert "hiccup" in team.problems()["shapes.zip"]
    assert team.take_in() == []

    team.store.delete(arrival.job.problem_path)
    team.take_in()
    assert team.names() == ["shapes"]
    assert not team.store.list("attempts")


def test_attempts_that_were_killed_count(team, archive):
    team.store.write("inbox/shapes.zip", archive)
    [arrival] = list_inbox(team.store)
    assert [claim_attempt(team.store, arrival.job.key) for _ in range(MAX_ATTEMPTS)] == [1, 2, 3]
    team.take_in()
    assert "interrupted" in team.problems()["shapes.zip"]
    assert team.names() == []


def test_a_snapshot_with_new_results_is_owed_a_selector(team, shapes):
    register(team.store, shapes)
    assert team.settled().unfitted is None
    snapshot = commit(team.store, lambda current: current.changed("import", {"results": "tables/new"}))
    assert team.look().unfitted is None
    assert team.look(after=SETTLE).unfitted == snapshot.number
    team.store.write(selector_path(selector_key(snapshot, "accuracy", starter=True)), b"fitted")
    assert team.look().unfitted is None


def test_an_idle_look_reads_no_object(team, archive, monkeypatch):
    team.store.write("inbox/shapes.zip", archive)
    team.take_in()
    team.look()
    listed, listing = [], team.store.list
    monkeypatch.setattr(team.store, "list", lambda prefix: listed.append(prefix) or listing(prefix))
    for request in ("read", "exists", "write"):
        monkeypatch.setattr(team.store, request, None)
    team.look()
    assert len(listed) == 6
