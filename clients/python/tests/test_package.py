"""The package as pip installs it, into a Python that has nothing else."""

import shutil
import subprocess
import sys

from harness import REPO

PROJECT = REPO / "clients/python"


def pip(command, *args):
    subprocess.run(
        [sys.executable, "-m", "pip", command, "-q", "--no-index", "--no-build-isolation", *args], check=True
    )


def check_installed(site):
    assert (site / "nscell/py.typed").exists()
    assert sorted(entry.name.split("-")[0] for entry in site.iterdir()) == ["nscell", "nscell"]
    command = [sys.executable, "-ES", "-c", "import nscell; print(nscell.run('print(6 * 7)').stdout, end='')"]
    assert subprocess.check_output(command, cwd=site, text=True) == "42\n"


def test_from_a_wheel(tmp_path):
    pip("wheel", "-w", tmp_path, PROJECT)
    pip("install", "--target", tmp_path / "site", *tmp_path.glob("nscell-*-py3-none-any.whl"))
    check_installed(tmp_path / "site")


def test_from_a_git_url(tmp_path):
    repo = tmp_path / "repo"
    shutil.copytree(PROJECT, repo / "clients/python")
    # It has the version.
    shutil.copy(PROJECT / "../../Cargo.toml", repo)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command], cwd=repo, check=True
        )
    pip("install", "--target", tmp_path / "site", f"nscell @ git+file://{repo}#subdirectory=clients/python")
    check_installed(tmp_path / "site")
