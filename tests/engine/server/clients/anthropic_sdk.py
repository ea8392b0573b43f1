"""Streams a tool call and the answer after its result, and prints what happened. It needs the `anthropic` package.

The server's address and key come from ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY.
"""

import json

import anthropic

TOOL = {
    "name": "get_temperature",
    "description": "Get the current temperature in a city.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}

client = anthropic.Anthropic()
messages = [{"role": "user", "content": "What is the temperature in Oslo right now?"}]
counted = client.messages.count_tokens(model="model", messages=messages, tools=[TOOL])
with client.messages.stream(model="model", max_tokens=200, messages=messages, tools=[TOOL]) as stream:
    called = stream.get_final_message()

calls = [block for block in called.content if block.type == "tool_use"]
results = [{"type": "tool_result", "tool_use_id": call.id, "content": "23 degrees Celsius"} for call in calls]
messages += [{"role": "assistant", "content": called.content}, {"role": "user", "content": results}]
with client.messages.stream(model="model", max_tokens=200, messages=messages, tools=[TOOL]) as stream:
    answer = "".join(stream.text_stream)
    answered = stream.get_final_message()

try:
    client.messages.create(model="another", max_tokens=1, messages=messages)
except anthropic.NotFoundError as error:
    error_type = error.body["error"]["type"]

summary = {
    "inputs": [call.input for call in calls],
    "stop_reasons": [called.stop_reason, answered.stop_reason],
    "answer": answer,
    "uncounted_tokens": called.usage.input_tokens + called.usage.cache_read_input_tokens - counted.input_tokens,
    "error_type": error_type,
}
print(json.dumps(summary))
