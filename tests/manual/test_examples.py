"""The manual's commands, configurations, requests and Rust run as they stand, with the newest packages from PyPI.

Its Python runs in clients/python/tests (test_docs.py, test_agents.py, test_frameworks_page.py), in
third_party/test_e2b.py and in front/test_mcp_files.py. A block that is marked `py` needs the network, and is not run.
"""

import gzip
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from environments import Host, with_packages_of
from harness import NSCELL, PATIENCE, REPO, Daemon
from manual import PAGES, blocks, examples
from wire_session import Session

pytestmark = [pytest.mark.toolchains, pytest.mark.host_only]

# These change the host, or need what CI lacks: a registry, a terminal, a nightly compiler, an idle machine, PyTorch.
# tests/guest installs the package and the units in a machine of its own.
NOT_RUN = re.compile(
    r"systemctl|systemd|apt-get|usermod|apparmor|/etc/|sudo install|pip install|cargo |tests/run|benches/|micromamba"
    r"|--conda|env remove|--image|environment bench|--dockerfile|env prune|nscell shell"
)
PROBLEM = {"task_id": "HumanEval/0", "prompt": "def f():\n", "entry_point": "f", "test": "def check(f): assert f()"}
# What the examples take for granted.
FILES = {
    "solve.cpp": "int main() {}",
    "input.txt": "",
    "sales.csv": "n\n1\n",
    "report.py": "import pandas; pandas.read_csv('sales.csv').plot()",
    "fetch.py": "import urllib.request\nopen('page.html', 'w')\nurllib.request.urlopen('https://example.com')",
    "HumanEval.jsonl.gz": gzip.compress(json.dumps(PROBLEM).encode()),
    "samples.jsonl": "\n".join(json.dumps({"task_id": "HumanEval/0", "completion": " return 1"}) for _ in range(100)),
}
# Their output is of one host's data, so only its first line is compared.
ILLUSTRATIONS = ("nscell eval", "nscell status", "sudo nscell sessions")


def each(*languages):
    found = examples(*languages)
    return pytest.mark.parametrize("text", [text for _, text in found], ids=[page for page, _ in found])


@pytest.fixture(scope="module")
def daemon(science, tmp_path_factory):
    wrapper = with_packages_of(f"{science.dir}/newest/files/env")
    with Host(tmp_path_factory.mktemp("environments"), wrapper=wrapper) as host:
        assert host.run("import pandas; assert pandas.__version__ >= '3'")["status"] == "ok"
        yield host


def test_every_kind_of_example_is_run():
    known = {"", "console", "json", "py", "python", "rust", "sh", "text", "toml", "wire", "yaml"}
    assert {language for page in PAGES for language, _ in blocks(page)} <= known


def shell(daemon, folder, commands, offline=True):
    """What the commands print. A gateway gets its port in a network of its own, and ends with them."""
    for name, data in FILES.items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    listening = " &\nuntil curl -so /dev/null localhost:8080/health; do kill -0 $!; sleep 0.1; done"
    script = re.sub(r"(?m)^(nscell gateway[^#&\n]*).*", rf"\1 2>gateway.log{listening}", "\n".join(commands))
    head = """set -e; sudo() { "$@"; }; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"""
    wrapper = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"] if offline else []
    env = os.environ | {"NSCELL_SOCKET": str(daemon.socket), "PATH": f"{Path(NSCELL).parent}:{os.environ['PATH']}"}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    argv = [*wrapper, "bash", "-c", f"{head}\n{script}"]
    return subprocess.run(argv, cwd=folder, env=env | {"no_proxy": "localhost"}, timeout=5 * PATIENCE, **options)


@each("sh")
def test_commands(daemon, tmp_path, text):
    commands = [line for line in text.replace("\\\n", "").splitlines() if not NOT_RUN.search(line)]
    if re.search("DOCKER_HOST|harbor run", text):
        pytest.skip("it pulls from Docker Hub; tests/harnesses does the same with images of its own")
    if not any(re.match(r"(sudo )?nscell ", line) for line in commands):
        pytest.skip("none of its commands can run here")
    done = shell(daemon, tmp_path, commands, offline="env create" not in text)
    assert done.returncode == 0, done.stdout


@each("console")
def test_commands_print_what_is_shown(daemon, tmp_path, text):
    commands, shown = [], ""
    with Session(daemon) as session:
        for command, output in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", text):
            if command.startswith("cat "):
                (tmp_path / command.removeprefix("cat ")).write_text(output)
            else:
                commands.append(re.sub(r"\b[0-9a-f]{32}\b", session.id, command))
                shown += (
                    output.partition("\n")[0].partition(" at /")[0] if command.startswith(ILLUSTRATIONS) else output
                )
        # A refused program's status is not 0.
        done = shell(daemon, tmp_path, [f"{line} || true" if "--allow" in line else line for line in commands])
    assert done.returncode == 0, done.stdout
    pieces = [re.sub(r"\d+", r"\\d+", re.escape("".join(piece.split()))) for piece in re.split(r",?\s*\.\.\.,?", shown)]
    assert re.search(".*".join(pieces), "".join(done.stdout.split())), done.stdout


@each("toml")
def test_a_configuration_is_accepted(science, tmp_path, text):
    if "[keys]" in text:
        (tmp_path / "keys.toml").write_text(text)
        (tmp_path / "keys.toml").chmod(0o600)
        assert shell(science, tmp_path, ["nscell gateway --keys keys.toml"]).returncode == 0
        return
    # The operator's own folders, programs and group.
    text = re.sub(r'(?m)^(prefix|root) = "/.*\n', "", text).replace('"graders"', '"root"')
    text = re.sub(r'source = "/[^"]*"', f'source = "{REPO}/seccomp"', text)
    text = re.sub(r'(?m)^dir = "/[^"]*"', f'dir = "{tmp_path}"', re.sub(r'(?m)^user = "\w+"', 'user = "root"', text))
    with Daemon(text.replace("[runtimes.sabline]\n", "")) as configured:
        assert configured.run("print(6 * 7)")["stdout"] == "42\n"


@each("json")
def test_json_is_what_it_claims_to_be(daemon, tmp_path, text):
    message = json.loads(text)
    if "op" in message:
        if message.get("code") == "...":
            message["code"] = "#include <iostream>\nint main() { int a, b; std::cin >> a >> b; std::cout << a + b; }"
        del message["id"]
        result = daemon.result(**message)
        assert result["status"] == "ok" if message["op"] == "run" else "passed" in json.dumps(result), result
    elif "error" in message:
        (tmp_path / "in.jsonl").write_text('{"argv": ["true"]}\n' * 2 + '{"argv": ["true"\n')
        assert message["error"]["message"] in shell(daemon, tmp_path, ["nscell batch in.jsonl || true"]).stdout
    else:
        server = message.get("mcpServers", {"nscell": message})["nscell"]
        command = " ".join([server["command"], *server["args"]])
        done = shell(
            daemon, tmp_path, ["mkdir inbox", f"""echo '{{"jsonrpc": "2.0", "id": 7, "method": "ping"}}' | {command}"""]
        )
        assert done.returncode == 0 and '"id":7' in done.stdout, done.stdout


@each("wire")
def test_the_wire_answers_as_shown(daemon, text):
    """Every field that is shown in full must be in the reply, but for numbers that depend on the host."""
    with Session(daemon) as session, daemon.connect() as connection:
        replies, session_id = [], session.id
        for line in text.splitlines():
            if line.startswith("> "):
                connection.send_bytes(line[2:].replace("5f0c...", session_id).encode())
            elif start := re.match(r'< \{"id": (\d+), "(\w+)"', line):
                while not (found := [each for each in replies if each["id"] == int(start[1]) and start[2] in each]):
                    replies.append(connection.receive())
                    assert "error" not in replies[-1] or f'"id": {replies[-1]["id"]}, "error"' in text, replies[-1]
                replies.remove(found[0])
                session_id = found[0].get("result", {}).get("session", session_id)
                for field in re.findall(r'"\w+": (?:"(?:\\.|[^"])*?(?:"|(?=\.\.\.))|\w+)', line):
                    assert field.startswith(('"pid"', '"offset"', '"session"')) or field in json.dumps(found[0])


def test_the_rust_client(daemon, tmp_path):
    """lc-tools' example is left to `clients/test lc-tools`, which builds that large crate."""
    bodies = "".join(f"{{\n{text}}}\n" for page, text in examples("rust") if page != "frameworks")
    main = f"#[tokio::main]\nasync fn main() -> Result<(), nscell::Error> {{\n{bodies}Ok(())\n}}"
    (tmp_path / "main.rs").write_text(main)
    built = subprocess.check_output(["cargo", "build", "--locked", "--message-format=json"], cwd=REPO, text=True)
    files = [name for line in built.splitlines() for name in json.loads(line).get("filenames", [])]
    nscell, tokio = (
        next(file for file in files if re.search(rf"/lib{name}(-\w+)?\.rlib$", file)) for name in ("nscell", "tokio")
    )
    crates = [f"--extern=nscell={nscell}", f"--extern=tokio={tokio}", f"-L{Path(tokio).parent}"]
    subprocess.run(
        ["rustc", "--edition=2024", *crates, "-o", tmp_path / "main", tmp_path / "main.rs"], cwd=REPO, check=True
    )
    done = shell(daemon, tmp_path, ["./main"])
    assert done.returncode == 0, done.stdout
