"""Use this server through LangChain. It runs in the clients' own environment."""

import asyncio
import sys
from typing import Literal

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel

QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    city: Literal["Paris", "Lyon"]


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It rains in {city}."


def main(model: str, embedder: str) -> None:
    # The answers are bounded, since a small model may run on. All else is LangChain's default.
    chat = ChatOllama(model=model, num_predict=48, validate_model_on_init=True)
    answer = chat.invoke(QUESTION)
    assert answer.content
    assert answer.usage_metadata["output_tokens"]
    assert len(list(chat.stream(QUESTION))) > 2
    assert asyncio.run(chat.ainvoke(QUESTION)).content
    assert isinstance(chat.with_structured_output(Capital).invoke(QUESTION), Capital)
    call = {"name": "get_weather", "args": {"city": "Oslo"}, "id": "1"}
    loop = [
        HumanMessage("What is the weather in Oslo?"),
        AIMessage("", tool_calls=[call]),
        ToolMessage(get_weather("Oslo"), tool_call_id="1"),
    ]
    after = chat.bind_tools([get_weather]).invoke(loop)
    assert after.content or after.tool_calls
    assert OllamaLLM(model=model, num_predict=48).invoke(QUESTION)

    embeddings = OllamaEmbeddings(model=embedder, validate_model_on_init=True)
    query = embeddings.embed_query("a boat on the water")
    texts = embeddings.embed_documents(["A ferry crosses the fjord.", "The tax is due in May."])
    near, far = (sum(a * b for a, b in zip(query, each, strict=True)) for each in texts)
    assert near > far
    print(f"LangChain: {answer.content!r}; after a tool, {after.content or after.tool_calls!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
