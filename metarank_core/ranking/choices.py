"""The models and recipes that a run of `train` may choose among."""

from collections.abc import Mapping, Sequence

from metarank_core.portfolio import PORTFOLIO
from metarank_core.recipe import DEFAULT_RECIPE, Recipe
from metarank_core.settings import Settings
from metarank_core.zoo.catalogue import published
from metarank_core.zoo.resolve import default_zoo
from metarank_core.zoo.spec import ModelSpec

# Beside the default models, for a device and a budget that can afford them.
LARGER_MODELS = ("vit_base_patch14_dinov2.lvd142m",)


def larger_models(specs: Sequence[ModelSpec]) -> list[ModelSpec]:
    """None for a user who has named the candidates."""
    return list(map(published, LARGER_MODELS)) if {spec.name for spec in specs} == default_zoo().keys() else []


def is_recipe_stated(settings: Settings) -> bool:
    """Then `train` runs it once, whatever it is expected to add."""
    return recipes_for(settings) is not PORTFOLIO


def recipes_for(settings: Settings) -> Mapping[str, Recipe]:
    """The user's own, or else the portfolio. With `steps`, only those that fine-tune."""
    is_named = settings.recipe != DEFAULT_RECIPE or DEFAULT_RECIPE in settings.recipes
    recipes = settings.chosen_recipes if is_named else PORTFOLIO
    if not settings.steps:
        return recipes
    return {
        name: each.model_copy(update={"steps": settings.steps}) for name, each in recipes.items() if each.steps != 0
    }
