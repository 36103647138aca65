import pytest

from eventgraph.agents.plans import parse_plan
from tests.capped import run_capped


@pytest.mark.parametrize(
    "text",
    [
        '["a", "b"]',
        '```json\n[\n  "a",\n  "b"\n]\n```',
        'Here [as asked] is the plan [1]: ["a", "b"]. See [the docs](x) and [].',
        'Unlike ["x", "y", "z"], mine is:\n```\n["a", "b"]\n```\nNot ["c"].',
        'I will read row["name"]: ["a", " b ", ""]',
        'Plan: ["a", "b"]\nNotes:\n- be careful',
        '{"steps": ["a", "b"]}',
        '[{"step": 1, "description": "a"}, {"step": "b"}]',
        "The plan [draft]:\n1. a\n2) b\nThat is all [].",
        "- a\n* b",
        "  • a\r\n\r\n  • b\r\n",
        "- [ ] a\n- [ ] b",
        "**Step 1:** a\nStep 2: b",
        'The tools are ["search", "calc", "mail"].\n1. a\n2. b',
        'The format is ["step 1", "step 2", "step 3"]. So: ["a", "b"]',
        "1. Delete it all\n2. Give up\n</think>\n\n1. a\n2. b",
        '<think>\n["x"]\n</think>1. a\n2. b',
        "**Reasoning:**\n1. x\n   or so\n2. y\n\n**Plan:**\n1. a\n2. b",
        "## Plan\n- a\n- b\n## Alternatives considered\n- x",
        '{"todo": ["a", "b"], "thoughts": ["x"]}',
        "1. a\n2. b\n\nNotes:\n- careful",
        '- Here: ["a", "b"]',
        "['a', 'b']",
        '["a", "b",]',
        "1.a\n2.b",
        "### 1. a\n### 2. b",
    ],
)
def test_plan_is_found(text):
    assert parse_plan(text) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "plan"),
    [
        ('["use x[0] and ]", "say \\"[hi]\\""]', ["use x[0] and ]", 'say "[hi]"']),
        ('1. Sort ["b", "a"]\n2. Print', ['Sort ["b", "a"]', "Print"]),
        ('[{"step": "1", "step_description": "Check"}]', ["Check"]),
        ('1. Call f with\n   {"tags": ["x"]}\n2. Go', ['Call f with {"tags": ["x"]}', "Go"]),
        ("1. Pack\n   - socks\n2. Go", ["Pack\n- socks", "Go"]),
        ("Nothing to do:\n- it is trivial\n[]", []),
        ("No plan is needed [really].", None),
        ("", None),
        ("<think>1. x\n2. y", None),
        ('["a", "b', None),
        ('[{"step": "a", "files": ["x"]}, {"step": "b", "files": []', None),
        ("[{}]", None),
        ('[{"id": 1, "task": "Pay", "args": {"euros": 5}}]', ['Pay {"args": {"euros": 5}}']),
        ('[{"tool": "close", "id": 4711}]', ['{"tool": "close", "id": 4711}']),
        ('[["open", "a.txt"]]', ['["open", "a.txt"]']),
        ("1. Read\nArgs: a.txt\n2. Save\n- to: b", ["Read\nArgs: a.txt", "Save\n- to: b"]),
        (repr(["use x[0]"] * 30), ["use x[0]"] * 30),
        ('["half of \\ud83d"]', ["half of \ufffd"]),
        ("['\\ud83d\\ude00']", ["\U0001f600"]),
        ('[{"a":' * 1200, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_awkward_replies(text, plan):
    assert parse_plan(text) == plan


def test_a_model_that_repeats_itself_does_not_stall_the_search():
    code = """
import sys
from eventgraph.agents.plans import parse_plan
for unit in sys.argv[1:]:
    print(parse_plan("1. a\\n2. b\\n\\nSo " + unit * 100_000))
"""
    units = ['["', "['a',", '["a"] ', '[{"a":']
    assert run_capped(code, *units, memory_mib=512, cpu_s=20) == ["['a', 'b']"] * len(units)
