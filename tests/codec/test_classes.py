"""How a stored name finds its class, and what happens when the class has changed."""

import functools
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import httpx2
import openai
import pydantic
import pytest
from openai.types.chat import ParsedChatCompletion
from openai.types.responses import ParsedResponse

from agentguard import CheckpointError
from agentguard._codec import known
from agentguard.stores.codec import KnownTypes, decode, encode, fingerprint

IMPORTS = """
import enum, pydantic, typing_extensions
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import *
T = TypeVar("T")
"""
ITEM = """
@dataclass
class Item:
    a: int = 1
"""


@pytest.fixture
def program_of(monkeypatch):
    """Load source text as the module ``shop``, as each new process would."""
    before = set(known.registered)
    monkeypatch.setattr(known, "_registry", known._registry)

    def load(*sources, future=False):
        module = types.ModuleType("shop")
        monkeypatch.setitem(sys.modules, "shop", module)
        header = "from __future__ import annotations\n" if future else ""
        exec(header + IMPORTS + "\n".join(map(textwrap.dedent, sources)), vars(module))
        return module

    yield load
    for cls in known.registered.keys() - before:
        del known.registered[cls]


def comes_back(value, step):
    back = decode(encode(value, KnownTypes.of(step)), KnownTypes.of(step))
    return back == value and type(back) is type(value)


@pytest.mark.parametrize("future", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "def step() -> Item: ...",
        "def step(items: list[Item], *, other: int): ...",
        "def step() -> dict[str, tuple[Item | None, ...]]: ...",
        "def step() -> Optional['Item']: ...",
        "def step() -> Annotated[list['Item'], 'note']: ...",
        "async def step() -> AsyncIterator[Item]: yield",
        "def step(make: Callable[[Item], int]): ...",
        "def step(a: 'Missing', b: 'not python', c: 'enum.Missing') -> 'Item': ...",
        "def step() -> 'absent.Missing[Item] | Missing': ...",
        "Tree = Union[Item, list['Tree']]\ndef step() -> Tree: ...",
        "Items = typing_extensions.TypeAliasType('Items', list[Item])\ndef step() -> Items: ...",
        "Special = NewType('Special', Item)\ndef step() -> Special: ...",
        "Bound = TypeVar('Bound', bound=Item)\ndef step(item: Bound) -> Bound: ...",
        "class Outer(TypedDict):\n  item: NotRequired['Item']\ndef step() -> Outer: ...",
        "class Outer(NamedTuple):\n  item: Item\ndef step() -> Outer: ...",
        "class Outer(pydantic.BaseModel):\n  items: list[Item]\ndef step() -> Outer: ...",
        "class Outer(pydantic.BaseModel):\n  _item: Item\ndef step() -> Outer: ...",
        "class Outer(pydantic.BaseModel, Generic[T]):\n  item: T\ndef step() -> Outer[Item]: ...",
        "@dataclass\nclass Outer(Generic[T]):\n  item: T\ndef step() -> Outer[Item]: ...",
        "@dataclass\nclass Outer:\n  more: 'list[Outer]'\n  lost: 'Missing'\n  item: Item\ndef step() -> Outer: ...",
        "class Base: ...\n@dataclass\nclass Outer(Base):\n  item: Item\ndef step() -> Base: ...",
        "class Agent:\n  Result = Item\n  def run(self) -> Result: ...\nstep = Agent().run",
        "@dataclass\nclass Agent:\n  item: Item\n  def run(self) -> Self: ...\nstep = Agent.run",
        "class Agent:\n  def __call__(self) -> Item: ...\nstep = Agent()",
    ],
)
def test_a_class_is_found_through_annotations(program_of, source, future):
    shop = program_of(ITEM, source, future=future)
    assert comes_back(shop.Item(), shop.step)
    assert comes_back(shop.Item(), functools.partial(shop.step))


def test_local_classes_are_found_from_string_annotations(program_of):
    source = """
        def make():
            @dataclass
            class Inner: ...
            @dataclass
            class Outer:
                inner: Inner
            def step() -> Outer:
                return Outer(Inner())
            return step
    """
    step = program_of(source, future=True).make()
    assert comes_back(step(), step)


def test_a_subclass_defined_after_the_first_use_is_found(program_of):
    shop = program_of(ITEM, "def step() -> Item: ...")
    known = KnownTypes.of(shop.step)
    encode(shop.Item(), known)
    exec("@dataclass\nclass Late(Item):\n  b: int = 2", vars(shop))
    assert decode(encode(shop.Late(), known), known) == shop.Late()


@pytest.mark.parametrize(
    "source",
    [
        "def step(): return Item()",
        "def step() -> Any: return Item()",
        "def step() -> object: return Item()",
        "class Pair(NamedTuple):\n  a: int\ndef step() -> tuple: return Pair(1)",
        "def step() -> Item:\n  class Local(Item): ...\n  return Local()",
        "def make():\n  class Local(Item): ...\n  return Local()\ndef step() -> Item: return make()",
        "class Box(pydantic.BaseModel, Generic[T]):\n  item: T\ndef step(): return Box[int](item=1)",
        f"Old = Item\n{ITEM}\ndef step() -> Item: return Old()",
    ],
)
def test_a_class_that_would_not_be_found_again_is_refused_on_saving(program_of, source):
    step = program_of(ITEM, source).step
    with pytest.raises(CheckpointError, match=r"type shop\..*would not be found again.*register_type\("):
        encode(step(), KnownTypes.of(step))


def test_loading_an_unknown_class_imports_and_calls_nothing(program_of, monkeypatch):
    shop = program_of(ITEM, "def step() -> Item: ...")
    data = encode(shop.Item(), KnownTypes.of(shop.step))
    with pytest.raises(CheckpointError, match=r"shop\.Item, which is not known"):
        decode(data)
    Path("trap.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(CheckpointError, match=r"trap\.Item, which is not known"):
        decode(data.replace(b"shop", b"trap"), KnownTypes.of(shop.step))
    assert not Path("imported").exists()


def reloaded(program_of, before, value, after):
    old = program_of(before, "def step() -> Item: ...")
    data = encode(eval(value, vars(old)), KnownTypes.of(old.step))
    new = program_of(after, "def step() -> Item: ...")
    return decode(data, KnownTypes.of(new.step)), new


RECORDS = pytest.mark.parametrize(
    "header",
    [
        "@dataclass\nclass Item:",
        "@dataclass(slots=True, frozen=True)\nclass Item:",
        "@pydantic.dataclasses.dataclass\nclass Item:",
        "class Item(NamedTuple):",
        "class Item(pydantic.BaseModel):",
    ],
)


def reloaded_record(program_of, header, fields):
    return reloaded(program_of, f"{header} a: int; b: list[str]", "Item(a=1, b=['x'])", f"{header} {fields}")


@RECORDS
@pytest.mark.parametrize(
    "fields", ["b: list[str]; a: int", "a: float | None; b: Sequence[str]", "a: int; b: list[str]; c: int = 3"]
)
def test_a_record_loads_after_a_compatible_change(program_of, header, fields):
    value, shop = reloaded_record(program_of, header, fields)
    assert (type(value), value.a, value.b) == (shop.Item, 1, ["x"])
    assert getattr(value, "c", None) == (3 if "c: int" in fields else None)


@RECORDS
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("a: int", "no longer has the field 'b'"),
        ("a: int; b: list[str]; c: int", "new field 'c' has no default"),
        ("a: str; b: list[str]", "saved int does not fit the type of its field 'a'"),
        ("a: int; b: list[int]", "saved list does not fit the type of its field 'b'"),
    ],
)
def test_a_record_is_refused_after_any_other_change(program_of, header, fields, reason):
    with pytest.raises(CheckpointError, match=f"Item has changed.*{reason}"):
        reloaded_record(program_of, header, fields)


def test_new_default_factories_and_private_attributes_are_filled_in(program_of):
    model = "class Item(pydantic.BaseModel): a: int"
    added = "; b: list = pydantic.Field(default_factory=list); _c: list = pydantic.PrivateAttr(default_factory=list)"
    value, shop = reloaded(program_of, model, "Item(a=1)", model + added)
    assert value == shop.Item(a=1)
    value, shop = reloaded(program_of, ITEM, "Item()", ITEM + "    b: list = field(default_factory=list)")
    assert value == shop.Item()


@pytest.mark.parametrize("base", ["enum.Enum", "enum.Flag"])
def test_an_enum_member_is_known_by_its_name(program_of, base):
    before = f"class Item({base}): A = 1; B = 2"
    value, shop = reloaded(program_of, before, "Item.A", f"class Item({base}): B = 1; A = 2")
    assert value is shop.Item.A
    with pytest.raises(CheckpointError, match="no member 'A'"):
        reloaded(program_of, before, "Item.A", f"class Item({base}): C = 1")


def test_a_class_that_became_another_kind_is_refused(program_of):
    with pytest.raises(CheckpointError, match="is now of the kind 'pydantic model'"):
        reloaded(program_of, ITEM, "Item()", "class Item(pydantic.BaseModel): a: int")


def test_a_registered_plain_class_is_refused_once_its_constructor_changes(program_of):
    plain = (
        "from agentguard.stores.codec import register_type\n@register_type\nclass Item:\n  def __init__(self, {}): ..."
    )
    with pytest.raises(CheckpointError, match="constructor's parameters"):
        reloaded(program_of, plain.format("a"), "Item(1)", plain.format("a, b"))


def test_a_scripts_class_is_found_however_the_script_is_run():
    script = """
        import dataclasses, pathlib
        from agentguard.stores.codec import *

        @dataclasses.dataclass
        class Item:
            a: int

        def step() -> Item: ...

        def main():
            saved = pathlib.Path("saved")
            if not saved.exists():
                saved.write_bytes(encode(Item(1), KnownTypes.of(step)))
            assert decode(saved.read_bytes(), KnownTypes.of(step)) == Item(1)
            print(fingerprint(Item(1)).hex())

        if __name__ == "__main__":
            main()
    """
    Path("jobs").mkdir()
    Path("jobs/__init__.py").touch()
    for path in ("jobs/audit.py", "renamed.py"):
        Path(path).write_text(textwrap.dedent(script))

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout

    imported = "-c", "from jobs.audit import main; main()"
    assert run("jobs/audit.py") == run("-m", "jobs.audit") == run(*imported)
    assert run("renamed.py")
    Path("saved").unlink()
    assert run(*imported) == run("jobs/audit.py")


BOX = "class Box(pydantic.BaseModel, Generic[T]):\n  item: T\n"


@pytest.mark.parametrize("returns", ["Box", "Box[T]", "Box[bytes]", "list[Box[Any]]"])
@pytest.mark.parametrize(
    "value",
    [
        "Box[int](item=1)",
        "Box[Item](item=Item())",
        "Box[dict[str, Item | None]](item={'a': None})",
        "Box[tuple[Literal['a', 1], ...]](item=('a',))",
        "Box[Box[str]](item=Box[str](item='a'))",
        "Box[list[T]](item=[1])",
        "Box(item=1)",
    ],
)
def test_a_generic_model_comes_back_with_its_arguments_in_a_process_that_has_not_met_them(program_of, returns, value):
    source = ITEM, BOX, f"def step(item: Item) -> {returns}: ..."
    old = program_of(*source)
    data = encode(eval(value, vars(old)), KnownTypes.of(old.step))
    new = program_of(*source)
    loaded, expected = decode(data, KnownTypes.of(new.step)), eval(value, vars(new))
    assert (type(loaded), loaded) == (type(expected), expected)


def test_a_generic_model_of_an_unknown_class_comes_back_equal(program_of):
    source = ITEM, BOX, "def step() -> Box[int]: ..."
    old = program_of(*source)
    data = encode(old.Box[old.Item | None](item=None), KnownTypes.of(old.step))
    new = program_of(*source)
    assert decode(data, KnownTypes.of(new.step)) == new.Box[new.Item | None](item=None)


def test_openais_parsed_replies_come_back_as_they_were():
    class Verdict(pydantic.BaseModel):
        score: int

    def serve(request):
        text = '{"score": 3}'
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        return httpx2.Response(200, json={"choices": [choice]} if "chat" in request.url.path else {"output": [message]})

    http = httpx2.Client(transport=httpx2.MockTransport(serve))
    client = openai.OpenAI(api_key="none", base_url="http://127.0.0.1:9", http_client=http)
    chat = client.chat.completions.parse(model="m", messages=[], response_format=Verdict)
    response = client.responses.parse(model="m", input="Judge.", text_format=Verdict)
    known = KnownTypes.of_types(ParsedChatCompletion[Verdict], ParsedResponse[Verdict])
    loaded = decode(encode([chat, response], known), known)
    assert (loaded, list(map(type, loaded))) == ([chat, response], [type(chat), type(response)])
    assert loaded[0].choices[0].message.parsed == loaded[1].output_parsed == Verdict(score=3)


def test_a_class_is_fingerprinted_by_name_unless_a_function_made_it(program_of):
    shop = program_of(ITEM, BOX)
    assert len({fingerprint(each) for each in (shop.Item, shop.Box, shop.Box[int], int, shop.Item())}) == 5
    assert fingerprint(shop.Item) == fingerprint(program_of(ITEM).Item)
    with pytest.raises(CheckpointError, match="cannot fingerprint"):
        fingerprint(shop.pydantic.create_model("Made", a=int))
