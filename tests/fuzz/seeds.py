"""Runs a property, a function of a `Random`, on many seeds.

By default the seeds are 0, 1, 2 and so on, so a run is quick and always the same. With FUZZ_SECONDS
set, each property takes new seeds for that long. FUZZ_SEED runs one seed alone.
"""

import os
import time
from random import Random, SystemRandom


def for_seeds(count, *fixtures):
    """The property gets the named fixtures after its `Random`."""

    def decorate(check):
        def test(request):
            for seed in _seeds(count, request.node.user_properties):
                try:
                    check(Random(seed), *map(request.getfixturevalue, fixtures))
                except BaseException as error:
                    error.add_note(f"Again: FUZZ_SEED={seed} make fuzz ARGS='-k {check.__name__}'")
                    raise

        return test

    return decorate


def _seeds(count, notes):
    if "FUZZ_SEED" in os.environ:
        yield int(os.environ["FUZZ_SEED"])
    elif "FUZZ_SECONDS" in os.environ:
        end = time.monotonic() + float(os.environ["FUZZ_SECONDS"])
        seed = first = SystemRandom().getrandbits(48)
        while time.monotonic() < end:
            yield seed
            seed += 1
        notes.append(("cases", seed - first))
    else:
        yield from range(count)
