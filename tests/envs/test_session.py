"""Tools as users write them, called as a model calls them."""

import asyncio
import datetime
import enum
import functools
import sys
from contextlib import closing

import pydantic
import pytest
from support import noise

from tapetum.chat.formats import QWEN
from tapetum.envs.session import Session, Setup, Toolkit
from tapetum.errors import UserError


def reply_to(tool, **arguments):
    """The call is in Qwen3.5's tags, whose values have no types."""
    session = Session(Setup(None, {}, [(tool, {})], [], QWEN, 10**6))
    (name,) = session.toolkit.schemas
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    with closing(session):
        session.reset({}, 0, [], session.tool_schemas())
        return session.step(f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>", False)


def shown(tool, **arguments):
    return [part.get("text", "IMAGE") for part in reply_to(tool, **arguments).messages[0]["content"]]


class Floor(enum.Enum):
    FIRST = "1"
    SECOND = "2"


def test_text_that_spells_a_number_stays_text():
    def search(query: str | None, floor: Floor, limit: int | None):
        return query, floor.value, limit

    assert shown(search, query=1984, floor=2, limit=3) == ["('1984', '2', 3)"]


class Point(pydantic.BaseModel):
    x: int


def test_arguments_become_what_the_function_declares():
    def visit(stops: list[Point], day: datetime.date | None, unit: str = pydantic.Field("km")):
        return f"{stops[0].x} {day and day.year} {unit}"

    assert shown(visit, stops=[{"x": 1}], day="2024-01-02") == ["1 2024 km"]
    assert shown(visit, stops=[{"x": 1}], day="null", unit="m") == ["1 None m"]
    assert reply_to(visit, stops=[{"y": 1}], day="null").call_errors == 1


def test_an_object_in_place_of_a_function_is_refused():
    with pytest.raises(UserError, match="a tool must be a function, and this is a Point"):
        reply_to(Point(x=1))


def look_up(index: str, query: str, limit: int = 1):
    return f"{index} {query} {limit}"


def test_a_cached_function_is_a_tool():
    assert shown(functools.cache(look_up), index="a", query="b") == ["a b 1"]


def test_a_partials_arguments_are_hidden_from_the_model():
    tool = functools.partial(look_up, "books", limit=5)
    parameters = Toolkit(Setup(None, {}, [(tool, {})], [], QWEN, 1)).schemas["look_up"]["function"]["parameters"]
    assert list(parameters["properties"]) == parameters["required"] == ["query"]
    assert shown(tool, query="owls") == ["books owls 5"]
    assert shown(tool, query="owls", limit=9) == ["Error: look_up takes no argument limit"]


IMAGE = noise(0, (4, 4))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"image": IMAGE, "found": 2}, ["{'found': 2}", "IMAGE"]),
        ({"crops": [IMAGE, IMAGE]}, ["IMAGE", "IMAGE"]),
        (("Found", IMAGE, 2), ["Found", "IMAGE", "2"]),
        ({"type": "text", "text": "a"}, ["a"]),
        ({"crops": []}, ["{'crops': []}"]),
        ({}, ["{}"]),
        (["a", "b"], ["['a', 'b']"]),
    ],
)
def test_a_results_images_stay_images_and_the_rest_is_text(result, expected):
    def tool():
        return result

    assert shown(tool) == expected


def exits():
    sys.exit(2)


async def exits_later():
    await asyncio.sleep(0)
    sys.exit(2)


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("tool", "said"), [(exits, "SystemExit(2)"), (exits_later, "SystemExit(2)"), (cancelled, "CancelledError()")]
)
def test_leaving_a_tool_is_an_error_like_any_other(tool, said):
    reply = reply_to(tool)
    assert (reply.messages[0]["content"][0]["text"], reply.call_errors, reply.done) == (f"Error: {said}", 1, False)
