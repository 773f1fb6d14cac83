import sqlite3
from contextlib import closing

import pytest

from burnish import BurnishError
from burnish.core.device import Ceilings
from burnish.core.nouns import Candidate, Outcome, Speedup, Verdict
from burnish.store.database import Store

OUTCOME = Outcome(
    "",
    Candidate("tiled", "kernel", "def forward(): ..."),
    {"tiled": Verdict(True, "", 1e-7, 2e-7, 0.5, Speedup(2.0, 1.9, 2.1)), "other": Verdict(False, "spills")},
    1.0,
    0.4,
)


def test_what_is_saved_comes_back_for_the_same_machine_only(home):
    Store("one").save_outcome("problem", "candidates", OUTCOME)
    Store("one").save_ceilings(Ceilings(1e12, {"half": 2e12}))
    assert Store("one").outcome("problem", "candidates") == OUTCOME
    assert Store("one").ceilings() == Ceilings(1e12, {"half": 2e12})
    assert Store("one").outcome("problem", "other candidates") is None
    assert Store("two").outcome("problem", "candidates") is None


def test_a_newer_store_is_refused_and_left_alone(home):
    path = Store("one").path
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(BurnishError, match="format 99"):
        Store("one")
    assert path.read_bytes() == before


def test_a_damaged_store_is_named_and_left_alone(home):
    path = Store("one").path
    path.write_text("not a database, but long enough to have a header")
    with pytest.raises(BurnishError, match=r"store\.sqlite.*Move the file away"):
        Store("one")
    assert path.read_text().startswith("not a database")
