"""What holds for the code tool in every framework."""

import asyncio
import copy
import gc

import pydantic
import pytest
from harness import wait_until
from programs import FLOOD, HOG, SLEEP, WRITE


class ToolChecks:
    """A subclass supplies `make`, and `call`, `call_async` and `shown`, which go through its framework."""

    def test_the_model_gets_both_streams_and_the_reason(self):
        text = self.call(self.make(), code="print('out'); raise SystemExit('err')")
        assert text.startswith("out\n[stderr]\nerr\n[error] ")
        assert "\n[timeout] " in self.call(self.make(timeout=1), code=f"print(1)\n{SLEEP}")
        assert self.call(self.make(), code=" ").startswith("[not run] ")

    def test_the_schema_has_only_code_and_a_choice_of_language(self):
        assert list(self.shown(self.make(timeout=5))) == ["code"]
        tool = self.make(languages=["python", "bash"])
        assert list(self.shown(tool)) == ["code", "language"]
        assert self.shown(tool)["language"]["enum"] == ["python", "bash"]
        assert self.call(tool, code="echo $((6 * 7))", language="bash") == "42"

    def test_the_model_cannot_change_the_language_or_the_limits(self):
        tool = self.make(limits={"memory_mb": 64})
        assert "SyntaxError" in self.call(tool, code="echo hi", language="bash")
        assert "[out_of_memory]" in self.call(tool, code=HOG, limits={"memory_mb": 1024})

    @pytest.mark.parametrize("stateful", [False, True])
    def test_the_budget_holds(self, stateful):
        tool = self.make(allow=["io"], stateful=stateful)
        assert self.call(tool, code=WRITE, allow=["fs"]).startswith("before\n[refused] ")
        assert asyncio.run(self.call_async(tool, code=WRITE)).startswith("before\n[refused] ")
        assert "may not create or change files" in tool.description

    def test_long_output_keeps_its_head_and_tail(self):
        text = self.call(self.make(max_output_chars=200), code=FLOOD)
        assert text.startswith("FIRST") and text.endswith("LAST") and "characters cut" in text and len(text) < 300

    def test_instances_share_nothing(self):
        first, second = self.make(stateful=True), self.make(stateful=True)
        first.limits["pids"] = 9
        first.env["A"] = "b"
        first.languages.append("sh")
        assert (second.limits, second.env, second.languages) == ({}, {}, ["python"])
        self.call(first, code="x = 1")
        assert "NameError" in self.call(second, code="x")
        assert "NameError" in self.call(copy.copy(first), code="x")
        assert self.call(first, code="x") == "[value]\n1"

    def test_state_and_files_last_until_the_session_ends(self, daemon):
        gc.collect()
        before = daemon.load()["sessions"]
        tool = self.make(stateful=True, files={"n.txt": "6"})
        self.call(tool, code="n = int(open('n.txt').read())")
        assert asyncio.run(self.call_async(tool, code="n * 7")) == "[value]\n42"
        for call in (self.call, lambda *args, **fields: asyncio.run(self.call_async(*args, **fields))):
            tool.session().close()
            text = call(tool, code="print(open('n.txt').read())")
            assert text.startswith("[state lost] ") and text.endswith("\n6")
        del tool
        wait_until(lambda: gc.collect() >= 0 and daemon.load()["sessions"] <= before, "the session ends with its tool")

    def test_the_socket_is_named_to_the_author_and_not_to_the_model(self, tmp_path, caplog):
        text = self.call(self.make(socket=tmp_path / "absent"), code="print(1)")
        assert "unavailable" in text and "/" not in text
        assert str(tmp_path) in caplog.text and "nscell serve" in caplog.text

    @pytest.mark.parametrize(
        "settings", [{"alow": ["io"]}, {"allow": "io"}, {"limits": {"memory": 1}}, {"languages": []}]
    )
    def test_a_wrong_setting_is_refused_at_once(self, settings):
        with pytest.raises(pydantic.ValidationError):
            self.make(**settings)
