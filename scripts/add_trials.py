"""Add the trials that a refresh has measured to the starter history.

    metarank refresh --store STORE --recipe portfolio --models MODELS
    python scripts/add_trials.py STORE

The starter keeps the trials that it has, so the portfolio can be measured in parts.
"""

import argparse
from pathlib import Path

import pandas as pd

from metarank_core.metadb.commits import gather
from metarank_core.metadb.history import Knowledge
from metarank_core.metadb.snapshots import Catalogue
from metarank_core.metadb.starter import STARTER
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import parquet_of


def main(path: Path) -> None:
    store = Store(str(path.absolute()))
    measured = Knowledge.of(store, gather(store), starter=False)
    starter = Knowledge.starter()
    trials = measured.tables["trials"].dropna(subset="test")
    new = set(trials["dataset"]) - starter.datasets.keys()
    # Its description tells a new dataset's family.
    descriptions = measured.tables["descriptions"]
    results = {*trials["result"], *descriptions.loc[descriptions["dataset"].isin(new), "result"]}
    for name, rows in measured.tables.items():
        if len(added := rows[rows["result"].isin(results)]):
            kept = starter.tables[name][~starter.tables[name]["result"].isin(results)]
            (STARTER / f"{name}.parquet").write_bytes(parquet_of(pd.concat([kept, added], ignore_index=True)))
    entries = {
        key: measured.datasets[key].model_copy(update={"origin": "starter", "active": False}) for key in sorted(new)
    }
    catalogue = Catalogue(datasets={**starter.datasets, **entries})
    (STARTER / "catalogue.json").write_text(catalogue.model_dump_json(indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path, metavar="STORE")
    main(**vars(parser.parse_args()))
