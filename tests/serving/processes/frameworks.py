"""Asks a server for a typed object through each agent framework, and prints the objects as JSON.

It runs in a Python that has the frameworks. The environment names the server and turns tracing off.
"""

import json
import sys

import agents
import pydantic_ai
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from tests.serving.processes.forecast import Forecast

MODEL = "glm-5"


def langchain_openai(question):
    return ChatOpenAI(model=MODEL).with_structured_output(Forecast).invoke(question)


def langchain_anthropic(question):
    return ChatAnthropic(model=MODEL).with_structured_output(Forecast).invoke(question)


def pydantic_ai_over(provider):
    def ask(question):
        agent = pydantic_ai.Agent(f"{provider}:{MODEL}", output_type=Forecast)
        return agent.run_sync(question).output

    return ask


def openai_agents(question):
    agent = agents.Agent(name="Forecaster", model=MODEL, output_type=Forecast)
    return agents.Runner.run_sync(agent, question).final_output


FRAMEWORKS = {
    "langchain-openai": langchain_openai,
    "langchain-anthropic": langchain_anthropic,
    "pydantic-ai on Chat Completions": pydantic_ai_over("openai-chat"),
    "pydantic-ai on Responses": pydantic_ai_over("openai-responses"),
    "pydantic-ai on Messages": pydantic_ai_over("anthropic"),
    "openai-agents": openai_agents,
}

if __name__ == "__main__":
    forecasts = {name: ask(sys.argv[1]) for name, ask in FRAMEWORKS.items()}
    assert all(isinstance(forecast, Forecast) for forecast in forecasts.values()), forecasts
    print(json.dumps({name: forecast.model_dump() for name, forecast in forecasts.items()}))
