"""A writer that loses a race tries again. Damage must not look like a race that never ends."""

from itertools import product

import pytest

from eventgraph import CorruptLog, EventgraphError, Log
from eventgraph.log.access import ledgers_of
from eventgraph.models import ScriptedProvider
from eventgraph.strict import RecordedProfile
from tests.stores import root_page
from tests.strict.hosts import begin


def child_pointers(db):
    """The offset of the low byte of each page number in the root of the `commits` table."""
    root = root_page(db, "commits")
    page = db.read_bytes()[root]
    assert page[0] == 5  # An inner page.
    cells = [int.from_bytes(page[12 + 2 * n : 14 + 2 * n]) for n in range(page[4])]
    return [root.start + cell + 3 for cell in [*cells, 8]]


def test_a_tree_that_points_at_a_wrong_page_hangs_no_append(db):
    with RecordedProfile(ScriptedProvider([]), db) as profile:
        feed = begin(profile, *"abcdef")
        for start in range(1, 6):
            profile.activate("alice", feed.epoch(start=start))
    pointers, whole, refusals = child_pointers(db), db.read_bytes(), []
    for changed, other in product(pointers, repeat=2):
        db.write_bytes(whole[:changed] + whole[other : other + 1] + whole[changed + 1 :])
        try:
            with Log(db, durability="normal") as log:
                feed = RecordedProfile(ScriptedProvider([]), log).feed("alice", "chat")
                feed.append("g")
                feed.append("h")
        except EventgraphError as error:
            refusals.append(str(error))
    assert any("out of order" in refusal for refusal in refusals)


def test_a_ledger_that_ends_before_what_was_read_of_it_is_damaged(log):
    ledgers = ledgers_of(log)
    assert [ledgers.append("notes", 0, "note", text) for text in "ab"] == [True, False]
    with pytest.raises(CorruptLog, match="out of order"):
        ledgers.append("notes", 2, "note", "c")
