"""A little of what `make soak` does at length."""

import random
import re
import subprocess
import sys

from tests.soak.damage import Specimen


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
