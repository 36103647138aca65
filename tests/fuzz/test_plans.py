"""A plan is found however a model lays it out, and no reply breaks the search."""

import json

from eventgraph.agents.plans import parse_plan
from eventgraph.core.codec.shapes import is_text
from tests.fuzz import drawing
from tests.fuzz.seeds import for_seeds

WORDS = ["read", "é語😀", "x[0]", 'row["a"]', "it's", '"so"', "3.5", "a\\b", "{}", "-", "[1]", "]"]
PROSE = ["", "Here is the plan:", "Sure [as asked]. See [1].", "I hope that helps!"]
NOISE = [
    *drawing.MARKS,
    '["',
    '"]',
    "['",
    "']",
    '[{"step":',
    "1. ",
    "- ",
    "```",
    "Plan:",
    "\\ud800",
]


def draw_steps(rng):
    return ["Do " + " ".join(rng.choices(WORDS, k=3)) for _ in range(rng.choice([1, 2, 5, 30]))]


def laid_out(rng, steps):
    mark = rng.choice(["{}. ", "{}) ", "- ", "* ", "**Step {}:** ", "### {}. ", "  • ", "- [ ] "])
    array = rng.choice([steps, [{"step": n, "description": s} for n, s in enumerate(steps)]])
    as_json = json.dumps(array, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
    listed = rng.choice(["\n", "\n\n"]).join(mark.format(n) + s for n, s in enumerate(steps, 1))
    return rng.choice([listed, listed, as_json, f"```json\n{as_json}\n```", repr(array)])


@for_seeds(1000)
def test_the_steps_are_found_in_any_layout(rng):
    steps = draw_steps(rng)
    reply = "\n".join([rng.choice(PROSE), laid_out(rng, steps), rng.choice(PROSE)])
    assert parse_plan(reply.replace("\n", rng.choice(["\n", "\r\n"]))) == steps


@for_seeds(1000)
def test_any_reply_gives_steps_that_can_be_sent_to_a_model(rng):
    damaged = drawing.harm_bytes(rng, laid_out(rng, draw_steps(rng)).encode())
    reply = rng.choice([drawing.text(rng, NOISE, 12), damaged.decode(errors="replace")])
    for step in parse_plan(reply) or ():
        assert is_text(step)
        assert step == step.strip() != ""
