import base64

import nscell.llm_sandbox  # noqa: F401
import pytest
from llm_sandbox import ArtifactSandboxSession, SandboxSession
from llm_sandbox.exceptions import LibraryInstallationNotSupportedError, NotOpenSessionError, SandboxTimeoutError
from programs import HOG, PLOT, PNG, SLEEP, WRITE


@pytest.fixture
def session():
    with SandboxSession(backend="nscell", limits={"memory_mb": 128}) as opened:
        yield opened


@pytest.mark.parametrize(
    ("lang", "code"),
    [
        ("python", "print(6 * 7)"),
        ("javascript", "console.log(6 * 7)"),
        ("cpp", '#include <cstdio>\nint main() { printf("%d\\n", 6 * 7); }'),
    ],
)
def test_languages(lang, code):
    with SandboxSession(backend="nscell", lang=lang) as session:
        assert session.run(code).stdout == "42\n"
    with pytest.raises(NotOpenSessionError):
        session.run(code)


def test_files_persist_and_variables_do_not(session):
    session.run("x = 1; print('x = 2', file=open('helper.py', 'w'))")
    result = session.run("import helper; print(helper.x); x")
    assert (result.stdout, result.exit_code) == ("2\n", 1) and "NameError" in result.stderr
    assert session.execute_command("ls; pwd").stdout == "helper.py\n/sandbox\n"


def test_stops_have_their_reason_and_spare_the_session(session):
    with pytest.raises(SandboxTimeoutError):
        session.run(SLEEP, timeout=0.5)
    result = session.run(HOG)
    assert result.exit_code == 137 and "[out_of_memory]" in result.stderr
    pieces = []
    assert session.run("print(1)", on_stdout=pieces.append).stdout == "".join(pieces) == "1\n"


def test_files_and_folders_are_copied_but_links_are_not(session, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/a").write_bytes(b"\xff")
    session.copy_to_runtime(str(tmp_path / "in"), "/sandbox/data")
    session.copy_to_runtime(str(tmp_path / "in/deep/a"), "b")
    session.execute_command("ln -s deep data/link")
    session.copy_from_runtime("/sandbox/b", str(tmp_path / "b"))
    assert (tmp_path / "b").read_bytes() == b"\xff"
    session.copy_from_runtime("/sandbox/data", str(tmp_path / "out"))
    assert [file.name for file in sorted((tmp_path / "out").rglob("*"))] == ["data", "deep", "a"]
    with pytest.raises(FileNotFoundError):
        session.copy_from_runtime("absent", str(tmp_path / "c"))


def test_plots():
    with ArtifactSandboxSession(backend="nscell") as session:
        result = session.run(PLOT)
    assert base64.b64decode(result.plots[0].content_base64).startswith(PNG), result.stderr


def test_the_budget_holds():
    with SandboxSession(backend="nscell", allow=["io"]) as session:
        result = session.run(WRITE)
    assert (result.stdout, result.exit_code) == ("before\n", 126) and "[refused]" in result.stderr


def test_what_cannot_be_honoured_is_refused(session):
    with pytest.raises(LibraryInstallationNotSupportedError):
        session.run("import numpy", libraries=["numpy"])
    with pytest.raises(ValueError, match="runtime_configs"):
        SandboxSession(backend="nscell", runtime_configs={"mem_limit": "64m"})
    with pytest.raises(TypeError, match="alow"):
        SandboxSession(backend="nscell", alow=["io"])
