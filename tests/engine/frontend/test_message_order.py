"""Conversations whose order of roles a template would refuse or would lose a part of, as published templates do."""

import pytest

from engine.frontend.chat_processor import Conversation
from tests.engine.frontend.test_tool_formats import CALLS, CLOCK, WEATHER, chat_processor, history

TURN = "|{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
REFUSE = "{{ raise_exception('refused') }}"


def template(body, before=""):
    return "{% if tools %}{% endif %}" + before + "{% for m in messages %}" + body + "{% endfor %}"


def turns(*texts):
    return [dict(zip(("role", "content"), text.split(":"), strict=True)) for text in texts]


def render(source, messages, **settings):
    return chat_processor(source, "hermes").render(Conversation(messages=messages, **settings)).text


LATER_SYSTEM = turns("system:S1", "user:Q1", "assistant:A1", "developer:S2", "user:Q2")
CALLED = history(CALLS[1:])


def test_a_template_that_takes_any_order_gets_the_conversation_as_it_is():
    messages = [*LATER_SYSTEM, *CALLED, *turns("user:Q3", "assistant:A3")]
    assert render(template(TURN), messages, tools=[CLOCK]) == (
        "|system:S1|user:Q1|assistant:A1|system:S2|user:Q2|user:Q|assistant:{}|tool:R0|user:Q3|assistant:A3"
    )


@pytest.mark.parametrize("reaction", ["", REFUSE], ids=["like gpt-oss", "like Qwen3.5"])
def test_a_later_system_message_joins_the_first_if_the_template_would_drop_or_refuse_it(reaction):
    is_later = "{% if m.role in ('system', 'developer') and not loop.first %}"
    source = template(is_later + reaction + "{% else %}" + TURN + "{% endif %}")
    assert render(source, LATER_SYSTEM) == "|system:S1\n\nS2|user:Q1|assistant:A1|user:Q2"
    assert render(source, LATER_SYSTEM[1:]) == "|system:S2|user:Q1|assistant:A1|user:Q2"


def test_a_template_like_mistral_nemos_keeps_the_system_message_after_a_result():
    system = "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}"
    source = template("{% if m.role != 'system' %}" + system + "{% endif %}" + TURN + "{% endif %}")
    earlier = turns("system:S", "user:Q0", "assistant:A0")
    assert render(source, [*earlier, *turns("user:Q")]) == "|user:Q0|assistant:A0S|user:Q"
    prompt = render(source, [*earlier, *CALLED], tools=[CLOCK])
    assert prompt == "|user:Q0|assistant:A0|user:S\n\nQ|assistant:{}|tool:R0"


def test_a_template_like_mistrals_gets_an_answer_between_a_result_and_the_users_message():
    is_too_early = "{% if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}"
    source = template(is_too_early + REFUSE + "{% endif %}" + TURN)
    prompt = render(source, [*CALLED, *turns("user:Q2")], tools=[CLOCK])
    assert prompt == "|user:Q|assistant:{}|tool:R0|assistant:Done.|user:Q2"


def test_a_template_like_gemmas_gets_parallel_results_and_the_users_text_in_one_message():
    is_repeated = "{% if not loop.first and loop.previtem.role == m.role %}"
    source = "{% for m in messages %}" + is_repeated + REFUSE + "{% endif %}|{{ m.content }}{% endfor %}"
    prompt = render(source, [*history(CALLS), *turns("user:Q2")], tools=[WEATHER, CLOCK])
    assert prompt.endswith("|<tool_response>\nR0\n</tool_response>\n\n<tool_response>\nR1\n</tool_response>\n\nQ2")


def test_a_template_like_gpt_osss_gets_a_description_and_parameters_for_every_function():
    function = "{{ tools[0].function | tojson }}"
    complete = '{"name": "clock", "description": "", "parameters": {"type": "object", "properties": {}}}'
    needs_description = template(TURN, before="{{ '' + tools[0].function.description }}" + function)
    assert render(needs_description, turns("user:Q"), tools=[CLOCK]) == f"{complete}|user:Q"
    assert render(template(TURN, before=function), turns("user:Q"), tools=[CLOCK]) == '{"name": "clock"}|user:Q'


def test_a_call_that_was_cut_short_does_not_end_a_conversation_with_a_template_like_qwen3_coders():
    messages = history([CALLS[0], ("weather", '{"city": "Os')])
    arguments = "{% for c in m.tool_calls %}({% for _, value in c.function.arguments | items %}{{ value }}{% endfor %})"
    source = template("|{{ m.content }}" + arguments + "{% endfor %}")
    assert render(source, messages, tools=[WEATHER]) == "|Q|(123)()|R0|R1"
    assert '\\"city\\": \\"Os' in render(template(TURN), messages, tools=[WEATHER])
