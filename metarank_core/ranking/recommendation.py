"""What `recommend` returns."""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING

from metarank_core.ranking import wording
from metarank_core.ranking.result import Findings

if TYPE_CHECKING:
    import pandas as pd


class Recommendation(Findings):
    """The answer of `recommend`. `best` is the first of its `models`."""

    def to_frame(self) -> pd.DataFrame:
        """A row for each model, best first, with those over the limits last."""
        import pandas as pd

        return pd.DataFrame([model.model_dump() for model in (*self.models, *self.over_limits)]).set_index("name")

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, rows = wording.table(self)
        lines = [tagged("th", (name.lstrip(">") for name in header)), *(tagged("td", row) for row in rows)]
        return (
            tagged("h4", [wording.headline(self)])
            + tagged("p", wording.summary(self))
            + f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
            + tagged("p", [wording.legend(self), *wording.cautions(self)])
        )
