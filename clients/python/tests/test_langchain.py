import base64

from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_tests import integration_tests, unit_tests
from nscell.langchain import NscellTool
from programs import PLOT, PNG
from tool_checks import ToolChecks


class TestTool(ToolChecks):
    make = NscellTool

    def call(self, tool, **arguments):
        return tool.invoke(arguments)

    async def call_async(self, tool, **arguments):
        return await tool.ainvoke(arguments)

    def shown(self, tool):
        return convert_to_openai_tool(tool)["function"]["parameters"]["properties"]


class Example:
    tool_constructor = NscellTool
    tool_invoke_params_example = {"code": "print(6 * 7)"}


class TestStandardUnit(Example, unit_tests.ToolsUnitTests):
    pass


class TestStandardIntegration(Example, integration_tests.ToolsIntegrationTests):
    pass


def test_figures_are_in_the_messages_artifact():
    message = NscellTool().invoke({"type": "tool_call", "id": "1", "name": "run_code", "args": {"code": PLOT}})
    assert message.content.startswith("[files] ")
    assert base64.b64decode(message.artifact["artifacts"][0]["base64"]).startswith(PNG)
