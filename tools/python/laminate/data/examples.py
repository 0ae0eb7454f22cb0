"""What a row means: a document, a prompt with its completion, or a conversation."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from laminate.data.rows import BLOCK, JSON_LAYOUT, Row, expect_whole_characters
from laminate.report import BadRow, Report, printable

Message = dict[str, Any]

# The fields that a row may have. --columns gives them other names.
CHAT_FIELDS = ("system", "tools", "documents", "chat_template_kwargs")
FIELDS = ("messages", "conversations", "instruction", "input", "output", "prompt", "completion", "text", *CHAT_FIELDS)
# Most templates render any role, so a misspelt "assistant" would silently go untrained.
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
PART_TYPES = ("text", "image", "image_url", "audio", "input_audio", "video", "file")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}


@dataclass
class Document:
    blocks: Iterable[str]  # end to end, its text


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Chat:
    """A message has a role and a content, which is text or, from a tool, an object. It may have a weight of 0 or 1."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: "tools", and so on


Example = Document | Completion | Chat


def as_text(value: object, name: str) -> str:
    """A number is spelt as in JSON, and a list of text parts is joined."""
    if isinstance(value, str):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if is_parts(value) and all(part["type"] == "text" and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    raise BadRow(f'has a "{name}" that is not text: {printable(json.dumps(value, default=str), 80)}')


def is_parts(value: object) -> TypeGuard[list[Row]]:
    return isinstance(value, list) and all(isinstance(part, dict) and part.get("type") in PART_TYPES for part in value)


def decoded(value: object, kind: type | tuple[type, ...], name: str) -> Any:  # noqa: ANN401  # of that kind
    """A list or an object, which a table or an API may hold as a string of JSON."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
        expect_whole_characters(value)
    if not isinstance(value, kind):
        wanted = "an object" if kind is dict else "a list"
        raise BadRow(f'must have {wanted}, or its JSON, as "{name}", but has {printable(value, 80)}')
    return value


def objects(value: object, name: str) -> list[Row]:
    """A list of objects, without their nulls. One object stands for a list of it."""
    items = decoded(value, (list, dict), name)
    items = [decoded(item, dict, name) for item in (items if isinstance(items, list) else [items])]
    return [{key: own for key, own in item.items() if own is not None} for item in items]


def tool_call(call: Row) -> Row:
    if "function" in call:
        return call | {"function": tool_call(decoded(call["function"], dict, "function"))}
    return call | {"arguments": decoded(call.get("arguments") or {}, dict, "arguments")}


def from_sharegpt(turn: Row) -> Message:
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    role = str(turn["from"]).strip().lower()
    if role == "function_call":
        calls = [{"type": "function", "function": call} for call in objects(turn.get("value"), "value")]
        return {"role": "assistant", "tool_calls": calls, **rest}
    return {"role": SHAREGPT_ROLES.get(role, role), "content": turn.get("value"), **rest}


def message_of(turn: Row) -> Message:
    message = from_sharegpt(turn) if "from" in turn and "role" not in turn else turn
    if "role" not in message:
        raise BadRow('has a message with no "role"')
    role = message["role"] = str(message["role"]).strip().lower()
    if role not in ROLES:
        raise BadRow(f"has the role {printable(role, 40)!r}, which is not one of {', '.join(ROLES)}")
    if calls := [tool_call(call) for call in objects(message.pop("tool_calls", None) or [], "tool_calls")]:
        message["tool_calls"] = calls
    content = message.get("content")
    if content is None and not calls:
        raise BadRow(f'has a message from the {role} with no "content"')
    is_object = isinstance(content, dict | list) and not (content and is_parts(content))
    is_result = is_object and role in ("tool", "function", "ipython")
    message["content"] = content if is_result else "" if content is None else as_text(content, "content")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f'has the "weight" {printable(message["weight"], 40)}, but only 0 and 1 are supported')
    return message


def messages_of(value: object, name: str) -> list[Message]:
    return [message_of(turn) for turn in objects(value, name)]


class Fields:
    """A row's values by the names in FIELDS. It remembers which columns were used."""

    def __init__(self, row: Row, columns: dict[str, str]) -> None:
        self.row = {name.strip().lower(): value for name, value in row.items()}
        if len(self.row) < len(row):
            raise BadRow("has two columns whose names differ only in letter case or spaces")
        self.columns = {name: name for name in FIELDS if name not in columns.values()} | columns
        self.used: set[str] = set()

    def peek(self, name: str) -> Any:  # noqa: ANN401  # any JSON value
        return self.row.get(self.columns[name]) if name in self.columns else None

    def take(self, name: str) -> Any:  # noqa: ANN401
        self.used |= {self.columns[name]} if name in self.columns else set()
        return self.peek(name)

    def text(self, name: str) -> str:
        return "" if (value := self.take(name)) is None else as_text(value, name)

    def unused(self) -> list[str]:
        return [name for name, value in self.row.items() if name not in self.used and value not in (None, "", [], {})]


def chat_of(fields: Fields, messages: list[Message]) -> Chat:
    if not messages:
        raise BadRow("has no messages")
    if system := fields.text("system"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"].strip() != system.strip():
            raise BadRow('has a "system" column, and another system prompt in its messages')
    variables = decoded(fields.take("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    documents = fields.take("documents") or []
    if isinstance(documents, list):
        documents = [{"text": document} if isinstance(document, str) else document for document in documents]
    lists = {"tools": objects(fields.take("tools") or [], "tools"), "documents": objects(documents, "documents")}
    return Chat(messages, variables | {name: items for name, items in lists.items() if items})


def alpaca(fields: Fields) -> Chat:
    question = "\n\n".join(filter(None, (fields.text("instruction"), fields.text("input"))))
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": fields.text("output")}]
    return chat_of(fields, messages)


def is_conversation(value: object) -> bool:
    with suppress(BadRow):
        turns = objects(value, "")
        return bool(turns) and all("role" in turn or turn.keys() >= {"from", "value"} for turn in turns)
    return False


def prompt_and_completion(fields: Fields) -> Completion | Chat:
    prompt, completion = fields.take("prompt"), fields.take("completion")
    if not is_conversation(prompt):
        return Completion(fields.text("prompt"), fields.text("completion"))
    context = [message | {"weight": 0} for message in messages_of(prompt, "prompt")]
    answer = completion if is_conversation(completion) else [{"role": "assistant", "content": completion}]
    return chat_of(fields, context + messages_of(answer, "completion"))


def document(fields: Fields) -> Document:
    text = fields.text("text")
    return Document(text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


# By the fields that each needs. A row takes the first that it has, but a table's empty cells come last.
SHAPES: dict[tuple[str, ...], Callable[[Fields], Example]] = {
    ("messages",): lambda fields: chat_of(fields, messages_of(fields.take("messages"), "messages")),
    ("conversations",): lambda fields: chat_of(fields, messages_of(fields.take("conversations"), "conversations")),
    ("instruction", "output"): alpaca,
    ("prompt", "completion"): prompt_and_completion,
    ("text",): document,
}


def holds_rows(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" not in first and any(first.keys() >= set(shape) for shape in SHAPES)


def why_shapeless(row: Row, missing: list[str], shapes: list[tuple[str, ...]]) -> str:
    """`missing` are the columns that --columns names and the row lacks."""
    found = ", ".join(name for name, value in row.items() if value is not None)
    if names := " or ".join(f'"{name}"' for name in missing):
        return f"has no column {names}, which --columns names. It has: {found}"
    wanted = "; or ".join(" and ".join(f'"{name}"' for name in shape) for shape in shapes)
    wrapper = next((name for name, value in row.items() if holds_rows(value)), None)
    advice = f'if "{wrapper}" holds the rows, {JSON_LAYOUT}' if wrapper else "--columns gives other names"
    return f"must have {wanted}; {advice}. It has: {found}"


def example_of(row: Row, place: str, columns: dict[str, str], kind: str | None, report: Report) -> Example:
    """`kind` is "documents" or "samples" if only that is wanted. A shape that `columns` names a field of is too."""
    fields = Fields(row, columns)
    shapes = [shape for shape in SHAPES if kind in (None, "documents" if shape == ("text",) else "samples")]
    shapes = [shape for shape in shapes if columns.keys() & shape] or shapes
    present = [shape for shape in shapes if all(fields.peek(name) is not None for name in shape)]
    shape = min(present, key=lambda shape: all(fields.peek(name) == "" for name in shape), default=None)
    missing = sorted(set(columns.values()) - fields.row.keys())
    if shape is None:
        raise BadRow(why_shapeless(row, missing, shapes))
    example = SHAPES[shape](fields)
    for name in missing:
        report.note(f'{{}} rows have no column "{name}", which --columns names', place)
    for name in fields.unused():
        report.note(f'{{}} rows have the column "{printable(name, 40)}", which is not used', place)
    return example
