"""Wrote released.zip. It runs only on MetaRank 0.1.0 (commit fe54b44), and the archive is never written again.

python make_released_store.py FOLDER
"""

import os
import shutil
import sys
from pathlib import Path

from metarank_core import recommend
from metarank_core.jobs import curating
from metarank_core.jobs.gathering import gather
from metarank_core.jobs.importing import import_results
from metarank_core.jobs.pairs import Workshop
from metarank_core.jobs.planning import plan_refresh
from metarank_core.jobs.registering import register
from metarank_core.metadb.store import Store
from metarank_core.settings import load_settings
from tests.support import TINY_ZOO, write_shapes

os.chdir(sys.argv[1])
Path("zoo.toml").write_text(TINY_ZOO)
Path("past.csv").write_text("dataset,model,accuracy\npets,big,93.1\npets,small,88\n")
store, workshop = Store(str(Path("store").absolute())), Workshop()
chosen = {"store": store.url, "models": "zoo.toml", "steps": 1, "starter": False}


def shapes(name, seed):
    return write_shapes(Path(name), classes=("disc", "square"), train=5, test=2, seed=seed)


def refresh(**changes):
    for work in plan_refresh(store, load_settings(**chosen, **changes)).work:
        assert workshop.do(work).failure is None
    return gather(store)


register(store, shapes("first", 0))
refresh()
pinned = refresh(recipe="flipped", recipes={"flipped": {"flip": True}})
import_results(store, Path("past.csv"))
recommend(shapes("verified", 1), verify=1, output="winner", **chosen)
register(store, shapes("second", 2))
kept = curating.pin(store, pinned.number)
refresh()
curating.rollback(store, kept.number)
curating.pin(store, pinned.number)
for folder in ("cache", "selectors"):
    shutil.rmtree(Path("store", folder))
shutil.make_archive("released", "zip", "store")
