"""A code tool for CrewAI agents. Needs the `crewai` extra."""

from typing import Any

from crewai.tools import BaseTool
from crewai.types.callback import SerializableCallable
from pydantic import model_validator

from ._tool import CodeTool

__all__ = ["NscellTool"]


def _never_cache(_arguments: object = None, _result: object = None) -> bool:
    return False


class NscellTool(BaseTool, CodeTool):
    """Runs a model's code in a jail: `Agent(..., tools=[NscellTool()])`."""

    name: str = "run_code"
    description: str = ""
    # The same code need not give the same output twice.
    cache_function: SerializableCallable = _never_cache

    @model_validator(mode="before")
    @classmethod
    def _without_computed_fields(cls, fields: Any) -> Any:
        """CrewAI restores a tool from its dump, which also has the computed `tool_type`."""
        if isinstance(fields, dict) and "tool_type" in fields:
            return {name: value for name, value in fields.items() if name not in ("tool_type", "cache_function")}
        return fields

    def model_post_init(self, context: Any, /) -> None:
        self.description = self.description or self._describe()
        self.args_schema = self._schema()
        super().model_post_init(context)

    def _run(self, code: str, language: str | None = None) -> str:
        return self._execute(code, language).text

    async def _arun(self, code: str, language: str | None = None) -> str:
        return (await self._execute_async(code, language)).text
