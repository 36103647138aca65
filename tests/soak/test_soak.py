"""A little of what `make soak` does at length."""

import random
import re
import subprocess
import sys

from tests.soak.damage import Specimen
from tests.stores import PAGE_BYTES


def test_a_short_storm_of_signals_loses_and_repeats_nothing(pytestconfig):
    command = [sys.executable, "-m", "tests.soak.storm", "--kills", "5", "--seed", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=300)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_a_changed_byte_or_a_cut_gives_an_error_or_the_right_answer(tmp_path):
    specimen, rng = Specimen(tmp_path), random.Random(1)
    for offset in rng.sample(range(len(specimen.whole)), 50):
        specimen.change(offset, rng)
    for value in re.finditer(rb"note \d", specimen.whole):  # Only a hash can notice these.
        specimen.change(value.start(), rng)
    for length in rng.sample(range(1, len(specimen.whole)), 10):
        specimen.cut(length)
    assert len(specimen.figures) == 2


def test_a_tree_that_points_at_a_wrong_page_hangs_no_call(tmp_path):
    """A scan and a search then disagree about where a thread ends."""
    specimen = Specimen(tmp_path)
    commits_root, pages = specimen.commits_root, len(specimen.whole) // PAGE_BYTES
    assert specimen.whole[commits_root] == 5  # An inner page, whose byte 11 names its last child.
    for page in range(1, pages + 1):
        specimen.put(commits_root + 11, page)
    assert specimen.figures["refused, at least in part"] == pages - 1
