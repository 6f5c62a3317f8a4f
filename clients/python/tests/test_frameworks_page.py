"""The examples in docs/frameworks.md, run as they stand. The tests supply the names that they take for granted."""

import dspy
from deepagents import create_deep_agent
from dspy.utils import DummyLM
from inspect_ai.util import SandboxEnvironmentSpec
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from llm_sandbox import SandboxSession
from manual import example, examples
from scripted import SmolagentsModel
from smolagents import CodeAgent
from test_deepagents import ScriptedModel
from test_inspect import tool_replies


def run(mark, **names):
    exec(example("frameworks", mark), names)
    return names


def calling(tool, **arguments):
    return ScriptedModel(
        messages=iter([AIMessage("", tool_calls=[{"id": "1", "name": tool, "args": arguments}]), "done"])
    )


def test_none_is_left_out():
    """Ray's is in test_ray.py, which has a cluster."""
    assert [page for page, _ in examples("python")].count("frameworks") == 6


def test_langchain():
    agent = run("nscell.langchain", create_agent=create_agent, model=calling("run_code", code="print(6 * 7)"))["agent"]
    assert agent.invoke({"messages": "go"})["messages"][-2].content.strip() == "42"


def test_deepagents():
    def create_and_ask(model, **options):
        return create_deep_agent(model, **options).invoke({"messages": "go"})["messages"][-2].content

    model = calling("execute", command="echo $((6 * 7))")
    assert run("nscell.deepagents", create_deep_agent=create_and_ask, model=model)["agent"].startswith("42\n")


def test_inspect(tmp_path):
    (tmp_path / "nscell.yaml").write_text(example("inspect", "idle_timeout: "))
    spec = SandboxEnvironmentSpec("nscell", str(tmp_path / "nscell.yaml"))
    assert tool_replies(spec, [("bash", {"command": "echo $TZ"})], tmp_path) == ["UTC\n"]


def test_llm_sandbox(capsys):
    run("nscell.llm_sandbox", SandboxSession=SandboxSession)
    assert capsys.readouterr().out.strip() == "42"


def test_smolagents():
    model = SmolagentsModel(["final_answer(6 * 7)"])
    agent = run("nscell.smolagents", CodeAgent=CodeAgent, tools=[], model=model, task="go")["agent"]
    assert agent.memory.steps[-1].action_output == 42


def test_dspy():
    asked = []

    def note(number: int) -> None:
        """Notes a number."""
        asked.append(number)

    dspy.configure(lm=DummyLM([{"plan": "next", "code": "note(6 * 7)\nSUBMIT('done')"}]))
    try:
        run("nscell.dspy", dspy=dspy, tools=[note], question="what?")
    finally:
        dspy.configure(lm=None, interpreter_factory=None)
    assert asked == [42]
