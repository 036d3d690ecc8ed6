"""The same agents in each framework's ordinary style, on a model that is reached over HTTP."""

import asyncio
import os

from planbus import App

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

FRAMEWORKS = ["pydantic-ai", "openai-agents", "langchain"]


def model_for(framework, url, name="scripted"):
    if framework == "pydantic-ai":
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key="none"))
    if framework == "openai-agents":
        from agents import AsyncOpenAI, OpenAIChatCompletionsModel

        return OpenAIChatCompletionsModel(name, AsyncOpenAI(base_url=url, api_key="none"))
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=name, base_url=url, api_key="none", stream_usage=True)


def agent_for(framework, url, *functions, name="shop", model="scripted", output=None, deps_type=None, **more):
    """The functions are plain, or tools of that framework already."""
    chat, instructions = model_for(framework, url, model), f"You are the {name}."
    if framework == "pydantic-ai":
        from pydantic_ai import Agent

        more |= {"deps_type": deps_type} if deps_type else {}
        return Agent(
            chat, name=name, system_prompt=instructions, tools=functions, output_type=output or str, **more
        )
    if framework == "openai-agents":
        from agents import Agent, function_tool

        tools = [function_tool(each) if callable(each) else each for each in functions]
        return Agent(
            name=name, instructions=instructions, model=chat, tools=tools, output_type=output, **more
        )
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy

    more |= {"response_format": output and ProviderStrategy(output), "context_schema": deps_type}
    return create_agent(chat, functions, name=name, system_prompt=instructions, **more)


def with_deps(framework, work):
    """A tool that has the name of `work(deps, text)`, and takes the framework's context."""
    if framework == "pydantic-ai":
        from pydantic_ai import RunContext

        def tool(ctx: RunContext, text: str) -> str:
            return work(ctx.deps, text)
    elif framework == "openai-agents":
        from agents import RunContextWrapper

        def tool(ctx: RunContextWrapper, text: str) -> str:
            return work(ctx.context, text)
    else:
        from langchain.tools import ToolRuntime

        def tool(text: str, runtime: ToolRuntime[object]) -> str:
            return work(runtime.context, text)

    tool.__name__, tool.__doc__ = work.__name__, "Uses its deps."
    return tool


def delegate_to(framework, inner):
    """The tool `ask_billing(input)`."""
    if framework == "openai-agents":
        return inner.as_tool("ask_billing", "Ask billing.")
    if framework == "pydantic-ai":

        async def ask_billing(input: str) -> str:
            """Ask billing."""
            return (await inner.run(input)).output
    else:

        def ask_billing(input: str) -> str:
            """Ask billing."""
            return inner.invoke({"messages": [{"role": "user", "content": input}]})["messages"][-1].text

    return ask_billing


def run_alone(framework, agent, prompt):
    if framework == "pydantic-ai":
        return asyncio.run(agent.run(prompt)).output
    if framework == "openai-agents":
        from agents import Runner

        return asyncio.run(Runner.run(agent, prompt)).final_output
    return agent.invoke({"messages": [prompt]})["messages"][-1].text


def results(request):
    return [each["content"] for each in request.body["messages"] if each["role"] == "tool"]


def roles(request):
    return [each["role"] for each in request.body["messages"]]


def app_of(agent, **options):
    app = App()
    app.agent(agent, **options)
    return app


def guarded_agent(framework, url, function, is_allowed):
    """Its hook answers a call with "paid already" unless `is_allowed()`."""
    if framework == "pydantic-ai":
        from pydantic_ai import ModelRetry, Tool

        def validate(ctx, order):
            if not is_allowed():
                raise ModelRetry("paid already")

        return agent_for(framework, url, Tool(function, args_validator=validate))
    if framework == "openai-agents":
        from agents import ToolGuardrailFunctionOutput as Output
        from agents import ToolInputGuardrail, function_tool

        guardrail = ToolInputGuardrail(
            lambda _: Output.allow() if is_allowed() else Output.reject_content("paid already")
        )
        return agent_for(framework, url, function_tool(function, tool_input_guardrails=[guardrail]))
    from langchain.agents.middleware import wrap_tool_call
    from langchain.messages import ToolMessage

    @wrap_tool_call
    def guard(request, handler):
        return (
            handler(request)
            if is_allowed()
            else ToolMessage("paid already", tool_call_id=request.tool_call["id"])
        )

    return agent_for(framework, url, function, middleware=[guard])
