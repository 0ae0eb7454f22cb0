"""A conversation's or a completion's tokens, and which of them are trained on."""

from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from os.path import commonprefix

from laminate.data.dropped import is_dropped, parts_of, prints_nothing_of
from laminate.data.examples import Chat, Completion
from laminate.data.template import Template
from laminate.data.vocabulary import IGNORED, Vocabulary
from laminate.report import BadRow, Report, printable

STAND_IN = {"role": "assistant", "content": "\ue000"}
DIVIDER = "\ufdd0"  # Unicode keeps it out of text
MOST_PARTS = 64  # that are checked in a conversation, since each takes its own renderings
Span = tuple[int, int]  # of characters


@dataclass
class Sample:
    ids: list[int]
    labels: list[int]  # not shifted


def shared_start(a: str, b: str) -> int:
    return len(commonprefix([a, b]))  # noqa: RUF071  # of characters, which is what is meant


def answer_spans(template: Template, chat: Chat, whole: str) -> dict[int, Span]:
    """By turn, where each answer lies in `whole`: what changes when a placeholder stands in for it.

    Rendering a prefix of the chat would not do, since some templates treat the last turns differently. To find many
    answers in one rendering, dividers at the end of the turns before them cut the text into sections.
    """
    answers = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
    divided, sections = list(chat.messages), [list[int]()]  # the answers in each section
    for turn in answers:
        before = divided[turn - 1]
        if sections[-1] and before["role"] != "assistant" and isinstance(text := before["content"], str):
            divided[turn - 1] = before | {"content": text.rstrip() + DIVIDER + text[len(text.rstrip()) :]}
            sections.append([])
        sections[-1].append(turn)
    texts = template.render(replace(chat, messages=divided)).split(DIVIDER) if len(sections) > 1 else [whole]
    if len(texts) != len(sections) or "".join(texts) != whole:  # the template reads that text, or leaves it out
        divided, sections, texts = chat.messages, [answers], [whole]

    spans = {}
    for rank in range(max(map(len, sections))):
        chosen = {section[rank] for section in sections if rank < len(section)}
        messages = [STAND_IN if turn in chosen else message for turn, message in enumerate(divided)]
        others, start = [], 0
        with suppress(BadRow):  # which would be about the placeholders, and not about the row
            others = template.render(replace(chat, messages=messages)).split(DIVIDER, len(texts) - 1)
        if len(others) != len(texts):
            raise BadRow("needs a chat template with generation blocks, since this one's turns depend on the answers")
        for section, text, other in zip(sections, texts, others, strict=True):
            if rank < len(section) and text != other:
                begin = shared_start(text, other)
                end = len(text) - shared_start(text[begin:][::-1], other[begin:][::-1])
                spans[section[rank]] = start + begin, start + end
            start += len(text)
    return spans


class Labeller:
    def __init__(self, vocabulary: Vocabulary, template_name: str | None, report: Report) -> None:
        self.vocabulary, self.template_name, self.report = vocabulary, template_name, report
        self.end_tokens: set[int] = set()  # that the samples so far teach

    @cached_property
    def template(self) -> Template:
        return Template(self.vocabulary, self.template_name)

    def sample(self, example: Completion | Chat, place: str) -> Sample:
        return self.chat(example, place) if isinstance(example, Chat) else self.completion(example, place)

    def completion(self, example: Completion, place: str) -> Sample:
        """The two texts are tokenized as one. A token that has a part of the completion is trained on."""
        if self.template_name:
            raise BadRow("has a prompt and a completion that are text, to which --chat-template does not apply")
        if not example.completion:
            self.report.note("{} samples have an empty answer", place)
        (encoding,) = self.vocabulary.encode([example.prompt + example.completion])
        opening = self.vocabulary.opening(encoding.ids)
        ids = opening + encoding.ids + self.vocabulary.closing(encoding.ids)
        first = len(opening) + bisect_right([end for _, end in encoding.offsets], len(example.prompt))
        self.end_tokens.add(ids[-1])
        return Sample(ids, [IGNORED] * first + ids[first:])

    def chat(self, chat: Chat, place: str) -> Sample:
        """Trains on what the template's generation blocks mark, or else on each answer and the token that ends it."""
        chat = self.template.suited(chat)
        whole = self.template.render(chat)
        (encoding,) = self.vocabulary.encode([whole])
        ids, marks = encoding.ids, self.template.marked_tokens(chat)
        unwanted = {turn for turn, message in enumerate(chat.messages) if message.get("weight") == 0}
        spans = answer_spans(self.template, chat, whole) if marks is None or unwanted else {}
        ends = [end for _, end in encoding.offsets]
        if marks is None:
            runs = [self.with_end(span, ids, ends, whole) for turn, span in spans.items() if turn not in unwanted]
        else:
            context: set[int] = set()
            for begin, end in (spans[turn] for turn in unwanted & spans.keys()):
                context.update(range(bisect_right(ends, begin), bisect_right(ends, max(begin, end - 1)) + 1))
            runs = [run for run in runs_of(marks) if context.isdisjoint(run)]

        labels = [IGNORED] * len(ids)
        for run in runs:
            labels[run.start : run.stop] = ids[run.start : run.stop]
            last = next((at for at in reversed(run) if whole[ends[at - 1] : ends[at]].strip()), run.start)
            if (marker := self.vocabulary.markers.get(ids[last])) and (marks is None or marker.special):
                self.end_tokens.add(ids[last])
        self.report_losses(chat, whole, place)
        return Sample(ids, labels)

    def with_end(self, answer: Span, ids: list[int], ends: list[int], whole: str) -> range:
        """An answer's tokens, up to the one that ends its turn."""
        first, after = (bisect_right(ends, character) for character in answer)
        for last in range(after, len(ids)):
            if ids[last] in self.vocabulary.markers:
                return range(first, last + 1)
            if whole[answer[1] : ends[last]].strip():
                break
        raise BadRow("has an answer after which the chat template puts no end token")

    def report_losses(self, chat: Chat, whole: str, place: str) -> None:
        parts = parts_of(chat)
        if len(parts) > MOST_PARTS:
            self.report.note("{} samples have too many keys to check that the chat template prints them all", place)
        for part in (part for part in parts[:MOST_PARTS] if is_dropped(self.template, chat, part)):
            self.report.note(f"{{}} samples have {printable(part, 80)} that the chat template does not print", place)
        if (tools := chat.variables.get("tools")) and tools[0] and str(tools[0]) in whole:
            self.report.note("{} samples have tools that the chat template prints in Python's spelling", place)
        are_calls = ["tool_calls" in own for own in chat.messages if own["role"] == "assistant" and not own["content"]]
        if are_calls and (not all(are_calls) or prints_nothing_of(self.template, chat, "tool_calls")):
            self.report.note("{} samples have an empty answer", place)
        if any(message.get("weight") == 1 and message["role"] != "assistant" for message in chat.messages):
            self.report.note('{} samples have a "weight" of 1 outside the answers, which alone are trained on', place)
        if len(chat.messages) > 1 and chat.messages[-1]["role"] == "assistant":
            prompt = self.template.render(replace(chat, messages=chat.messages[:-1]), ask=True)
            if missing := prompt[shared_start(prompt, whole) :].strip():
                what = "{} samples differ from the generation prompt, which a model will meet when it answers"
                self.report.note(what, f"{place} lacks {printable(missing, 40)}")


def runs_of(marks: list[int]) -> list[range]:
    """The stretches that are not 0."""
    groups = (list(group) for marked, group in groupby(range(len(marks)), marks.__getitem__) if marked)
    return [range(group[0], group[-1] + 1) for group in groups]
