"""Settings: arguments first, then `METARANK_*` variables, then one TOML file."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_cache_path, user_config_path, user_data_path
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from metarank_core.errors import InputError, explain_invalid
from metarank_core.portfolio import PORTFOLIO, PORTFOLIO_NAME
from metarank_core.recipe import DEFAULT_RECIPE, Objective, Recipe, Training, View

Precision = Literal["auto", "bfloat16", "float32"]

FILE_NAME = "metarank.toml"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="METARANK_", env_ignore_empty=True, extra="forbid", frozen=True, hide_input_in_errors=True
    )

    store: str = Field(
        default_factory=lambda: str(user_data_path("metarank") / "store"),
        description="A folder or `s3://bucket/prefix`; by default in your data folder. "
        "S3 takes the usual `AWS_*` variables, `AWS_ENDPOINT_URL` among them.",
    )
    starter: bool = Field(default=True, description="Whether the history includes the one that ships with MetaRank.")
    models: Annotated[tuple[str, ...], NoDecode] = Field(default=(), description="The candidates; by default the nine.")
    precision: Precision = Field(
        default="auto",
        description="`bfloat16`, `float32`, or `auto` for the fastest that gives the same features, int8 included.",
    )
    device: str = Field(
        default="auto", description="`cpu`, `mps`, `cuda`, `cuda:N`, or `auto` for the best on which a kernel runs."
    )
    view: View | Literal["auto"] = Field(
        default="auto",
        description="What a model sees of a picture: `whole`, `crop` (its centre), or `auto` to decide by dataset.",
    )
    objective: Objective = Field(default="accuracy", description="`accuracy`, `balanced_accuracy` or `macro_f1`.")
    recipe: str = Field(
        default=DEFAULT_RECIPE, description="The name of the fine-tuning recipe in use, or `portfolio`."
    )
    recipes: dict[str, Recipe] = Field(default={}, description="Your own recipes, by name.")
    steps: PositiveInt | None = Field(default=None, description="Fine-tune for this many steps, not the recipe's.")

    scheduler: str | None = Field(
        default=None, description="The address of a Dask scheduler; by default a local cluster."
    )
    workers: PositiveInt | None = Field(
        default=None, description="The processes of a local cluster; by default one for each GPU, or by the cores."
    )
    pair_seconds: PositiveFloat = Field(default=6 * 3600, description="A pair that takes longer fails.")
    pair_gigabytes: PositiveFloat | None = Field(
        default=None,
        description="A pair that needs more memory fails; by default a machine's workers divide 80% of it.",
    )
    outage_seconds: float = Field(
        default=600, ge=0, description="How long a flow waits for a store or workers that are down."
    )
    refresh_seconds: PositiveFloat = Field(default=3600, description="The interval of the scheduled refresh.")
    watch_seconds: PositiveFloat = Field(default=30, description="How often the inbox is looked at.")
    settle_seconds: PositiveFloat = Field(
        default=60, description="How long an upload must stay unchanged to count as whole."
    )

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch("auto|cpu|mps|cuda(:[0-9]+)?", device):
            raise ValueError("it is auto, cpu, mps, cuda or cuda:N")
        return device

    @field_validator("models", mode="before")
    @classmethod
    def _split_on_commas(cls, models: Any) -> Any:
        return [name.strip() for name in models.split(",") if name.strip()] if isinstance(models, str) else models

    @field_validator("store")
    @classmethod
    def _absolute_and_without_secrets(cls, store: str) -> str:
        if "://" not in store:
            return str(Path(store).expanduser().absolute())
        if not store.startswith("file://") and ("@" in store or "?" in store):
            raise ValueError("give credentials in AWS_* variables, not in the URL, which is shown in logs")
        return store

    @model_validator(mode="after")
    def _recipe_exists(self) -> Self:
        if self.recipe not in (DEFAULT_RECIPE, PORTFOLIO_NAME, *PORTFOLIO, *self.recipes):
            raise ValueError(f"there is no [recipes.{self.recipe}] in the settings file")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        path = settings_file()
        return init_settings, env_settings, InitSettingsSource(settings_cls, _settings_in(path) if path else {})

    @property
    def chosen_recipes(self) -> dict[str, Recipe]:
        """By name: the one that `recipe` names, or those of the portfolio."""
        if self.recipe == PORTFOLIO_NAME and self.recipe not in self.recipes:
            return PORTFOLIO
        return {self.recipe: ({DEFAULT_RECIPE: Recipe()} | PORTFOLIO | self.recipes)[self.recipe]}

    def trainings(self, pictures: int) -> list[Training]:
        """How a dataset with this many training images is fine-tuned."""
        recipes = self.chosen_recipes.items()
        return [Training.of(name, recipe, self.objective, pictures, self.steps, self.view) for name, recipe in recipes]

    def training(self, pictures: int) -> Training:
        """Where one recipe is needed, the default one stands in for the portfolio."""
        settings = self.model_copy(update={"recipe": DEFAULT_RECIPE}) if self.chosen_recipes is PORTFOLIO else self
        return settings.trainings(pictures)[0]


def load_settings(**arguments: Any) -> Settings:
    """The settings, with every argument that is not None on top."""
    try:
        return Settings(**{name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        raise explain_invalid(error, "The settings") from error
    except SettingsError as error:
        raise InputError(f"The settings cannot be used: {error}") from error


def settings_file() -> Path | None:
    if named := os.environ.get("METARANK_SETTINGS"):
        return Path(named)
    return next((path for path in (Path(FILE_NAME), user_config_path("metarank") / FILE_NAME) if path.is_file()), None)


def _settings_in(path: Path) -> dict[str, Any]:
    """With the store and any zoo file found from the file's folder, wherever the command is run."""
    values = read_toml(path)

    def located(text: str) -> str:
        return text if "://" in text else str(path.absolute().parent / Path(text).expanduser())

    if isinstance(values.get("store"), str):
        values["store"] = located(values["store"])
    if isinstance(models := values.get("models"), str | list):
        listed = models.split(",") if isinstance(models, str) else models
        values["models"] = [located(each.strip()) if str(each).endswith(".toml") else each for each in listed]
    return values


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}") from error


def cache_folder() -> Path:
    """For what belongs to this machine and can be made again, such as downloads and latencies."""
    return Path(os.environ.get("METARANK_CACHE") or user_cache_path("metarank"))


def downloads_folder() -> Path:
    return cache_folder() / "downloads"
