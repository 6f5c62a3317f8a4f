"""A code tool for LangChain and LangGraph agents. Needs the `langchain` extra."""

from typing import Any, Literal

from langchain_core.tools import BaseTool, ToolException
from pydantic import ConfigDict

from ._tool import CodeTool, Report

__all__ = ["NscellTool"]


class NscellTool(BaseTool, CodeTool):
    """Runs a model's code in a jail: `create_agent(model, tools=[NscellTool()])`.

    A tool message's `artifact`, which the model does not see, is the daemon's whole result, with files and figures.
    """

    model_config = ConfigDict(extra="forbid")

    name: str = "run_code"
    description: str = ""
    response_format: Literal["content", "content_and_artifact"] = "content_and_artifact"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"handle_tool_error": True, **settings})
        self.description = self.description or self._describe()
        self.args_schema = self._schema()

    def _run(self, code: str, language: str | None = None) -> Any:
        return self._respond(self._execute(code, language))

    async def _arun(self, code: str, language: str | None = None) -> Any:
        return self._respond(await self._execute_async(code, language))

    def _respond(self, report: Report) -> str | tuple[str, dict[str, Any]]:
        if report.result is None:
            raise ToolException(report.text)
        return report.text if self.response_format == "content" else (report.text, report.result.raw)
