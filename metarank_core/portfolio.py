"""The recipes that `train` chooses among. `metarank refresh --recipe portfolio` measures them."""

from metarank_core.recipe import Recipe

# As the setting `recipe`, it stands for all of them.
PORTFOLIO_NAME = "portfolio"

_FROZEN = Recipe(steps=0, head="fitted")
# For little time: small batches at a high rate, on smaller images, with the first stages frozen.
_QUICK = Recipe(
    head="fitted",
    epochs=10,
    batch_size=8,
    batch_norm_batch_size=32,
    rate_factor=2.5,
    head_rate=1e-3,
    least_crop=0.6,
    frozen_share=0.25,
)
_LONG = Recipe(head="fitted", epochs=30, rate_factor=1, head_rate=1e-3, least_crop=0.4, flip="auto")

# Every run begins with this one, so that a model is saved early.
FIRST_RECIPE = "frozen-128"

PORTFOLIO = {
    FIRST_RECIPE: _FROZEN.model_copy(update={"size": 128}),
    "frozen-168": _FROZEN.model_copy(update={"size": 168}),
    "frozen-224": _FROZEN.model_copy(update={"size": 224}),
    "quick-128": _QUICK.model_copy(update={"size": 128, "training_size": 84}),
    # Pixels pay where the features are good already, and a high rate would harm those.
    "quick-168": _QUICK.model_copy(update={"size": 168, "training_size": 112, "rate_factor": 1.5}),
    "quick-224": _QUICK.model_copy(update={"size": 224, "training_size": 154, "rate_factor": 1.5, "flip": "auto"}),
    "long-224": _LONG.model_copy(update={"size": 224}),
    # Small details may lie anywhere, so these crop little.
    "frozen-384": _FROZEN.model_copy(update={"size": 384}),
    "long-384": _LONG.model_copy(update={"size": 384, "least_crop": 0.8}),
}
