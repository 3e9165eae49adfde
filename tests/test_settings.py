import pytest

from metarank_core import InputError
from metarank_core.portfolio import PORTFOLIO
from metarank_core.settings import Settings, load_settings


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    monkeypatch.setenv("METARANK_SETTINGS", str(tmp_path / "metarank.toml"))
    return tmp_path / "metarank.toml"


def test_arguments_beat_the_environment_which_beats_the_file(settings_file, monkeypatch):
    settings_file.write_text('steps = 1\nworkers = 1\nmodels = ["a"]\nrecipe = "long"\n[recipes.long]\nflip = true')
    monkeypatch.setenv("METARANK_STEPS", "2")
    monkeypatch.setenv("METARANK_MODELS", "b, c")
    settings = load_settings(steps=3, workers=None)
    assert (settings.steps, settings.models, settings.workers) == (3, ("b", "c"), 1)
    assert settings.training(100).recipe.flip


def test_paths_in_the_file_are_relative_to_it(settings_file, monkeypatch):
    settings_file.write_text('store = "history"\nmodels = ["resnet18", "zoo.toml"]')
    monkeypatch.delenv("METARANK_STORE")
    settings = load_settings()
    assert settings.store == str(settings_file.with_name("history"))
    assert settings.models == ("resnet18", str(settings_file.with_name("zoo.toml")))


@pytest.mark.parametrize(
    ("text", "message"),
    [("stor = 'x'", "stor"), ("device = 'gpu'", "cuda:N"), ("steps = 0", "steps"), ("steps = ", "TOML")],
)
def test_a_mistake_is_named(settings_file, text, message):
    settings_file.write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings()


def test_credentials_in_a_store_url_are_refused_and_not_repeated():
    with pytest.raises(InputError, match="AWS_") as refusal:
        load_settings(store="s3://key:hunter2@bucket/prefix")
    assert "hunter2" not in str(refusal.value) + str(refusal.value.__cause__)


def test_every_setting_is_described():
    assert [name for name, field in Settings.model_fields.items() if not field.description] == []


def test_a_team_that_refreshes_the_portfolio_still_gets_rankings_for_the_default_recipe():
    settings = load_settings(recipe="portfolio")
    assert (len(settings.trainings(100)), settings.training(100).label) == (len(PORTFOLIO), "default")
