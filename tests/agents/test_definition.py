"""From a function to what a model is shown."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from eventgraph import Context, InvalidArgument
from eventgraph.agents import ToolError, create_react_graph, tool
from eventgraph.agents.tools import bind_call, is_async
from eventgraph.models import ScriptedProvider, ToolSpec
from tests.agents.scripts import add


def test_schema_comes_from_hints_and_hides_the_context():
    @tool(approval=True)
    def search(context: Context, text: "str", limit: Annotated[int, "At most."] = 5) -> "Nowhere":  # noqa: F821
        """Search the notes."""
        return text

    properties = {
        "text": {"type": "string"},
        "limit": {"type": "integer", "description": "At most.", "default": 5},
    }
    schema = {"type": "object", "properties": properties, "required": ["text"]}
    assert search.spec == ToolSpec("search", "Search the notes.", schema)
    assert (search.approval, search.repeatable, search(None, "x")) == (True, False, "x")


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city (str): Where,\n        exactly.\n    days: How long.\n",
        "Args:\n    city: Where, exactly.\n    days: How long.",
        "Parameters\n----------\ncity : str\n    Where,\n    exactly.\ndays\n    How long.\n",
        ":param str city: Where,\n    exactly.\n:type city: str\n:param days: How long.\n",
    ],
)
def test_docstring_describes_the_parameters(section):
    def weather(city, days): ...

    rest = "Returns\n-------\nA forecast."
    weather.__doc__ = f"Get the weather.\n\n{section}\n{rest}"
    spec = tool(weather).spec
    assert spec.description == f"Get the weather.\n\n{rest}"
    assert spec.parameters["properties"] == {
        "city": {"description": "Where, exactly."},
        "days": {"description": "How long."},
    }


def described(docstring):
    """The description of a tool with this docstring, then those of its two parameters."""

    def weather(city, days): ...

    weather.__doc__ = docstring
    spec = tool(weather).spec
    return spec.description, *(p.get("description") for p in spec.parameters["properties"].values())


@pytest.mark.parametrize(
    ("first", "between", "second"),
    [
        (":param city: Where.", ":returns: A forecast.", ":param days: How long."),
        (
            ":param city: Where.\n:type city: str",
            ":raises OSError: Offline.",
            ":arg days: How long.",
        ),
        ("Args:\n    city: Where.", "Returns:\n    A forecast.", "Params:\n    days: How long."),
        (
            "Args:\n    city: Where.",
            "Note:\n    It costs.\n\nAsk first.",
            "Args:\n  days: How long.",
        ),
        (
            "Parameters\n----------\ncity : str\n    Where.",
            "Returns\n-------\nstr\n    A forecast.",
            "Other Parameters\n----------------\ndays : int\n    How long.",
        ),
    ],
)
def test_no_description_is_lost_around_another_section(first, between, second):
    for gap in "\n", "\n\n":
        docstring = gap.join(["Get the weather.\n", first, between, second])
        assert described(docstring) == (f"Get the weather.\n\n{between}", "Where.", "How long.")


def test_numpy_parameters_may_share_a_description():
    assert described("Parameters\n----------\ncity, days : str\n    Any.") == ("", "Any.", "Any.")


@pytest.mark.parametrize(
    "text",
    ["Args:", "Args:\n    none at all", ":param", "Attributes:\n    city: Its own.", "A::\n  b"],
)
def test_what_does_not_read_as_parameters_stays_in_the_description(text):
    assert described(f"Get it.\n\n{text}") == (f"Get it.\n\n{text}", None, None)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int


class Line(pydantic.BaseModel):
    item: str


class Order(pydantic.BaseModel):
    lines: list[Line]


def test_arguments_become_their_declared_types():
    @tool
    def draw(n: int, /, at: list[Point], colour: Colour, order: Order, to: Path, how: Literal["a"]):
        return n, at, colour, order, to

    assert draw.spec.parameters["$defs"].keys() == {"Point", "Colour", "Line"}
    arguments = {"n": "3", "at": [{"x": 1}], "colour": "red", "to": "a.png", "how": "a"}
    made = bind_call(draw, {**arguments, "order": {"lines": [{"item": "pen"}]}}, None)()
    assert made == (3, [Point(1)], Colour.RED, Order(lines=[Line(item="pen")]), Path("a.png"))
    with pytest.raises(ToolError, match="lines"):
        bind_call(draw, {**arguments, "order": {}}, None)


def test_every_fault_in_the_arguments_is_named():
    with pytest.raises(ToolError, match=r"no parameter 'c'.*'b' is missing.*'a': Expected `int`"):
        bind_call(tool(add), {"a": "many", "c": 1}, None)


def test_what_a_partial_binds_is_neither_shown_nor_settable():
    def fetch(url: str, token: str, ctx, **more):
        """Fetch a page."""

    fetcher = tool(partial(fetch, token="hush"))
    assert (fetcher.name, list(fetcher.spec.parameters["properties"])) == ("fetch", ["url"])
    for hidden in "token", "ctx":
        with pytest.raises(ToolError, match=f"no parameter '{hidden}'"):
            bind_call(fetcher, {"url": "u", hidden: "x"}, None)


def test_methods_and_callable_objects_are_tools():
    class Shop:
        """Buy a thing."""

        async def __call__(self, item: str): ...
        def stock(self, item: str): ...

    buy, stock = tool(Shop()), tool(Shop().stock)
    assert (buy.name, buy.spec.description) == ("Shop", "Buy a thing.")
    assert is_async(buy)
    assert (stock.name, stock.spec.parameters["required"]) == ("stock", ["item"])


def test_tool_of_a_tool_keeps_what_it_does_not_change():
    changed = tool(tool(add, approval=True, name="plus"), repeatable=True)
    assert (changed.name, changed.approval, changed.repeatable) == ("plus", True, True)


def takes_code(callback: Callable[[], None]): ...


@pytest.mark.parametrize(
    ("tools", "complaint"),
    [
        ([lambda: None], "Pass name="),
        ([add, add], "Two tools are named 'add'"),
        ([takes_code], "'takes_code' have no schema"),
        (["add"], "A tool is a function"),
        (add, "a list of functions"),
    ],
)
def test_unusable_tools_are_refused_when_the_graph_is_built(tools, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        create_react_graph(ScriptedProvider([]), tools)


@pytest.mark.parametrize(
    ("docstring", "description"),
    [
        ("Args:\n    city: Where.\n    days: How long.", ""),
        ("Get.\n\nArgs:\ncity: Where.\ndays: How long.", "Get."),
        ("Get.\n\nArgs:\n  city: Where.\n  days: How long.\n  Give both", "Get.\n\nGive both"),
        ("Use\n---\nGet.\n\nArgs:\n  city: Where.\n  days: How long.", "Use\n---\nGet."),
        ("Get.\n\n:param dict[str, int] city: Where.\n:param list of int days: How long.", "Get."),
        (
            "Get.\n\nParameters\n---\ncity\n  Where.\ndays : int\n  How long.\n\nOnce.",
            "Get.\n\nOnce.",
        ),
    ],
)
def test_a_loosely_written_docstring_loses_nothing(docstring, description):
    assert described(docstring) == (description, "Where.", "How long.")
