"""Runs an agent with a tool and a typed result, and prints what happened. It needs the `openai-agents` package.

The server's address and key come from OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import asyncio
import json

from agents import Agent, Runner, function_tool, set_tracing_disabled
from pydantic import BaseModel

set_tracing_disabled(True)  # the SDK would send traces to OpenAI
asked_cities = []


class Weather(BaseModel):
    city: str
    degrees_celsius: int


@function_tool
def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    asked_cities.append(city)
    return f"It is 23 degrees Celsius in {city}."


async def main():
    agent = Agent(
        name="Forecaster",
        instructions="You are a helpful assistant.",
        model="model",
        tools=[get_temperature],
        output_type=Weather,
    )
    question = "What is the temperature in Oslo right now?"
    whole = await Runner.run(agent, question)
    streamed = Runner.run_streamed(agent, question)
    async for _ in streamed.stream_events():
        pass
    results = [result.final_output.model_dump() for result in (whole, streamed)]
    print(json.dumps({"asked_cities": asked_cities, "results": results}))


asyncio.run(main())
