"""Finds what a conversation has that its chat template does not print, by changing it and rendering again."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from laminate.data.examples import Chat, Message
from laminate.data.template import Template
from laminate.report import BadRow

STRUCTURE = ("role", "weight", "type", "id", "tool_call_id", "index")  # keys whose values are not meant to be read
SCHEMA = (*STRUCTURE, "required")  # likewise, within a tool or a call
FREE_FORM = ("arguments", "content")  # in which any key is the user's own
TAG = "~58213{}~"  # which no filter escapes or respells
Change = Callable[[Any], object]


@dataclass(frozen=True)
class Part:
    """A key in all the messages of one role, or with no role a variable."""

    key: str
    role: str | None = None

    def __str__(self) -> str:
        return f'"{self.key}" from the {self.role}' if self.role else f'"{self.key}"'


def parts_of(chat: Chat) -> list[Part]:
    parts = [Part(key) for key in chat.variables]
    for message in chat.messages:
        unread = STRUCTURE if message["role"] in ("user", "assistant") else (*STRUCTURE, "name")
        parts += [Part(key, message["role"]) for key in message if key not in unread]
    return list(dict.fromkeys(parts))


def with_leaves(value: object, change: Change, *, is_free: bool) -> object:
    if isinstance(value, list):
        return [with_leaves(item, change, is_free=is_free) for item in value]
    if not isinstance(value, dict):
        return change(value)
    return value | {
        key: with_leaves(item, change, is_free=is_free or key in FREE_FORM)
        for key, item in value.items()
        if is_free or key not in SCHEMA or isinstance(item, dict)
    }


def changed(chat: Chat, part: Part, change: Change) -> Chat:
    """With `change` applied to each text and number of the part."""

    def within(owner: Message) -> Message:
        return owner | {part.key: with_leaves(owner[part.key], change, is_free=part.key in FREE_FORM)}

    if not part.role:
        return replace(chat, variables=within(chat.variables))
    messages = [within(own) if own["role"] == part.role and part.key in own else own for own in chat.messages]
    return replace(chat, messages=messages)


def squeezed(text: str) -> str:
    """Templates trim and rearrange white space."""
    return "".join(text.split())


def prints_texts(template: Template, chat: Chat, part: Part) -> bool:
    """Each text gets a tag of its own at its end, and must be printed before that tag."""
    texts: dict[str, str] = {}  # by their tags' numbers

    def tagged(value: object) -> object:
        if not isinstance(value, str) or not value.strip():
            return value
        texts[number := str(len(texts))] = value.strip()
        return value.rstrip() + TAG.format(number) + value[len(value.rstrip()) :]

    chat = changed(chat, part, tagged)
    pieces = re.split(TAG.format(r"(\d+)"), squeezed(template.render(chat)) if texts else "")
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        text = texts.get(number, "")
        if before.endswith((squeezed(text), squeezed(json.dumps(text, ensure_ascii=False)[1:-1]))):
            texts.pop(number, None)
    return not texts


def heeds(template: Template, chat: Chat, part: Part, kinds: tuple[type, ...]) -> bool:
    """Whether other values of these kinds would give another text, or another generation prompt."""

    def other(value: object) -> object:
        if not isinstance(value, kinds):
            return value
        return value + TAG.format("") if isinstance(value, str) else type(value)(not value)  # type: ignore[call-arg]

    another = changed(chat, part, other)
    return another == chat or template.render(another, ask=True) != template.render(chat, ask=True)


def prints_nothing_of(template: Template, chat: Chat, key: str) -> bool:
    """Whether the text is the same without this key in any message."""
    messages = [{name: value for name, value in own.items() if name != key} for own in chat.messages]
    try:
        return template.render(replace(chat, messages=messages)) == template.render(chat)
    except BadRow:
        return False


def is_dropped(template: Template, chat: Chat, part: Part) -> bool:
    """It takes at most three renderings, however many turns there are."""
    try:
        if not part.role and part.key not in ("tools", "documents"):  # a setting, which may only choose a branch
            return not heeds(template, chat, part, (str, int, float))
        return not (prints_texts(template, chat, part) and heeds(template, chat, part, (int, float)))
    except BadRow:  # a template that refuses another value reads this one
        return False
