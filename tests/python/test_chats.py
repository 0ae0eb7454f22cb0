"""A conversation has transformers' tokens, the right ones are trained on, and nothing is dropped in silence."""

import json
import re
from unittest import mock

from laminate.data.template import Template
from text_support import AutoTokenizer, TextCase, lines, say, template

QUESTION, ANSWER = say("user", "Which way?"), say("assistant", "North.")
TOOL = {"type": "function", "function": {"name": "compass", "description": 'Says "north"\nor not'}}


def calling(arguments):
    return say("assistant", None, tool_calls=[{"function": {"name": "compass", "arguments": arguments}}])


def with_calls(arguments, content="{{ m.content }}"):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}" + arguments + "{% endfor %}"
    return template(content + calls, before="{% for t in tools or [] %}{{ t | tojson }}{% endfor %}")


class Chats(TextCase):
    def test_objects_are_printed_once_as_json_whatever_the_template_expects(self):
        encoded = "{{ m.content | tojson if m.role == 'tool' else m.content }}"
        for source in [
            with_calls("{{ c.function.arguments | tojson }}"),
            with_calls("{{ c.function.arguments }}", encoded),
            with_calls("{{ '' + c.function.arguments }}"),
        ]:
            model = self.byte_model(source)
            for arguments, tools in [({"é": True}, [TOOL]), ('{"é":true}', json.dumps([TOOL]))]:
                messages = [QUESTION | {"tool_calls": None}, calling(arguments), say("tool", {"way": None}), ANSWER]
                whole, trained = self.texts(model, {"messages": messages, "tools": tools})
                self.assertEqual(trained, 'compass{"é": true}<stop>North.<stop>')
                self.assertIn('<turn>tool:{"way": null}<stop>', whole)
                self.assertTrue(whole.startswith(json.dumps(TOOL) + "<turn>"))
                self.assertNotIn("does not print", self.said)

    def test_a_list_from_a_tool_is_its_result(self):
        for result in ([], [{"type": "buoy"}]):
            whole, _ = self.texts(self.byte_model(), {"messages": [say("tool", result), ANSWER]})
            self.assertIn(f"tool:{json.dumps(result)}<stop>", whole)

    def test_tools_that_a_template_spells_as_python_are_reported(self):
        row = {"messages": [QUESTION, ANSWER], "tools": [TOOL], "documents": ["A map."]}
        self.texts(self.byte_model(template(before="{{ tools }}{{ documents[0].text }}")), row)
        self.assertIn("prints in Python's spelling: /in.jsonl:1", self.said)
        self.assertNotIn("documents", self.said)

    def test_sharegpt_has_calls_too(self):
        turns = [("human", "?"), ("function_call", '{"name": "compass", "arguments": {}}'), ("observation", "N")]
        row = {"conversations": [{"from": role, "value": value} for role, value in turns]}
        whole = "<turn>user:?<stop><turn>assistant:compass{}<stop><turn>tool:N<stop>"
        model = self.byte_model(with_calls("{{ c.function.arguments | tojson }}"))
        self.assertEqual(self.texts(model, row), (whole, "compass{}<stop>"))

    def test_what_the_template_leaves_out_is_reported(self):
        model = self.byte_model(template("{{ m.content.split('</think>')[-1] | trim if m.role != 'system' }}"))
        self.texts(model, {"messages": [QUESTION, say("assistant", " North.\n")]})
        self.assertRegex(self.said, r"^wrote")
        for row, part in [
            ({"messages": [QUESTION, ANSWER | {"reasoning": "Moss."}]}, '"reasoning" from the assistant'),
            ({"messages": [QUESTION, say("assistant", "<think>Moss.</think>North.")]}, '"content" from the assistant'),
            ({"messages": [QUESTION, calling({})]}, '"tool_calls" from the assistant'),
            ({"messages": [QUESTION, ANSWER | {"train": False}]}, '"train" from the assistant'),
            ({"messages": [QUESTION, ANSWER], "system": "Be brief."}, '"content" from the system'),
            ({"messages": [QUESTION, ANSWER], "tools": [TOOL]}, '"tools"'),
            ({"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"brief": True}}, '"brief"'),
        ]:
            self.texts(model, row)
            self.assertIn(f"1 samples have {part} that the chat template does not print: /in.jsonl:1", self.said)

    def test_a_loss_is_reported_though_the_same_words_are_printed_elsewhere(self):
        plain, named = template(before="You were trained briefly. "), with_calls("")
        last_only = template("{{ m.reasoning if loop.last }}{{ m.content }}")
        echo, thought = say("user", "Which way by the compass?"), ANSWER | {"reasoning": "Moss."}
        for source, row, part in [
            (plain, {"messages": [echo, calling({"which": "way"})]}, '"tool_calls" from the assistant'),
            (named, {"messages": [echo, calling({"which": "way"})]}, '"tool_calls" from the assistant'),
            (named, {"messages": [echo, calling({"id": "way"})]}, '"tool_calls" from the assistant'),
            (named, {"messages": [echo, calling({"degrees": 3})]}, '"tool_calls" from the assistant'),
            (plain, {"messages": [echo, ANSWER | {"train": False}]}, '"train" from the assistant'),
            (plain, {"messages": [echo, ANSWER], "chat_template_kwargs": {"brief": "way"}}, '"brief"'),
            (plain, {"messages": [echo, ANSWER], "documents": ["North."]}, '"documents"'),
            (last_only, {"messages": [echo, thought, echo, thought]}, '"reasoning" from the assistant'),
        ]:
            with self.subTest(row):
                _, trained = self.texts(self.byte_model(source), row)
                self.assertEqual(re.findall("have (.*) that the chat template does not print", self.said), [part])
                self.assertEqual("1 samples have an empty answer" in self.said, trained == "<stop>")

    def test_what_the_template_reads_is_not_reported(self):
        before = "{{ 'Think hard.' if effort == 'high' }}{{ raise_exception('?') if mode != 'a' }}"
        source = template(
            "{{ '!' if m.loud }}{{ m.content | tojson if m.loud else m.content }}",
            before,
            "{{ '' if think else '<no>' }}",
        )
        messages = [say("user", '\n"Which way?"\n', loud=True), ANSWER]
        variables = {"effort": "high", "mode": "a", "think": True}
        self.texts(self.byte_model(source), {"messages": messages, "chat_template_kwargs": variables})
        self.assertRegex(self.said, r"^wrote")

    def test_keys_beyond_those_that_are_checked_are_reported(self):
        keys = {f"key{number}": [] for number in range(70)}
        self.texts(self.byte_model(), {"messages": [QUESTION, ANSWER | keys]})
        self.assertIn("1 samples have too many keys to check", self.said)

    def test_a_generation_prompt_that_the_rows_lack_is_reported(self):
        self.texts(self.byte_model(template(prompt="<think>")), {"messages": [QUESTION, ANSWER]})
        self.assertRegex(self.said, "generation prompt.*in.jsonl:1 lacks <think>")

    def test_weights_choose_the_answers_with_and_without_generation_blocks(self):
        turn = "{{ m.content }}<stop>\n"
        blocks = (
            "{% for m in messages %}<turn>{{ m.role }}:{% if m.role == 'assistant' and loop.index > 2 %}"
            "{% generation %}" + turn + "{% endgeneration %}{% else %}" + turn + "{% endif %}{% endfor %}"
        )
        messages = [QUESTION, say("assistant", "Up."), QUESTION, say("assistant", "South.", weight=0), QUESTION, ANSWER]
        self.assertEqual(self.texts(self.byte_model(), {"messages": messages})[1], "Up.<stop>North.<stop>")
        self.assertEqual(self.texts(self.byte_model(blocks), {"messages": messages})[1], "North.<stop>\n")
        opener = blocks.replace("{% generation %}", "{{ '<think>' if m.reasoning_content }}{% generation %}")
        messages[3]["reasoning_content"] = "Hm."
        self.assertEqual(self.texts(self.byte_model(opener), {"messages": messages})[1], "North.<stop>\n")
        half = self.file("in.jsonl", lines({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}))
        self.assertIn('"weight" 0.5', self.refusal("chat", self.byte_model(), half))

    def test_named_templates_and_variables_are_those_of_transformers(self):
        named = {name: template(before=name + "{{ mood }}") for name in ("default", "tool_use", "rag")}
        model = self.byte_model([{"name": name, "template": source} for name, source in named.items()])
        render = AutoTokenizer.from_pretrained(model).apply_chat_template
        for columns, words, options in [
            ({"chat_template_kwargs": '{"mood": "calm"}', "tools": []}, [], {"mood": "calm"}),
            ({"tools": [TOOL]}, [], {"tools": [TOOL]}),
            ({}, ["--chat-template=rag"], {"chat_template": "rag"}),
        ]:
            whole, _ = self.texts(model, {"messages": [QUESTION, ANSWER], **columns}, *words)
            self.assertEqual(whole, render([QUESTION, ANSWER], tokenize=False, **options))
        self.assertIn(
            "default, tool_use, rag", self.refusal("chat", model, self.folder / "in.jsonl", "--chat-template=x")
        )
        row = {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"truncation": True}}
        self.assertIn('"truncation"', self.refusal("chat", model, self.file("in.jsonl", lines(row))))

    def test_many_turns_take_no_more_renderings_than_few(self):
        counts = []
        for exchanges in (2, 200):
            turns = [say(role, f"{role[0]}{i} ") for i in range(exchanges) for role in ("user", "assistant")]
            with mock.patch.object(Template, "apply", autospec=True, side_effect=Template.apply) as spy:
                _, trained = self.texts(self.byte_model(), {"messages": turns}, "--seq=9000")
            self.assertEqual(trained, "".join(f"a{i} <stop>" for i in range(exchanges)))
            counts.append(spy.call_count)
        self.assertEqual(counts[0], counts[1])

    def test_answers_are_found_side_by_side_and_where_the_template_reads_the_text(self):
        turns = ["user:a?", "assistant:1", "assistant:2", "user:\ufdd0?", "assistant:", "user:c?", "assistant:c?"]
        row = {"messages": [say(*turn.split(":")) for turn in turns]}
        for body in ("{{ m.content }}", "{{ 'asks ' if m.role == 'user' and m.content[-1] == '?' }}{{ m.content }}"):
            for own in (row, {"messages": [*row["messages"][:3], QUESTION, *row["messages"][4:]]}):
                self.assertEqual(self.texts(self.byte_model(template(body)), own)[1], "1<stop>2<stop><stop>c?<stop>")
