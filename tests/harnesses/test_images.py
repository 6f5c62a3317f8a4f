"""Images, through Docker's own SDK and command."""

import io
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import docker
import pytest
from docker_engine import Engine, refusal
from harness import nscell, wait_until
from images import Registry, archive, busybox, entry, folder, layer, link


def test_pull_tag_and_remove(client):
    with Registry().serving() as registry:
        manifest = registry.push("1", [busybox(), layer(entry("pulled", b"yes"))], Cmd=["cat", "/pulled"])
        name = f"{registry.name}/team/app"
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(client.containers.run, [f"{name}:1"] * 3)) == [b"yes"] * 3
        with pytest.raises(docker.errors.ImageNotFound):
            client.images.pull(name, "2")
    image = client.images.get(f"{name}@{manifest['digest']}")
    assert image.tag("other", "x") and client.images.get(image.short_id).tags == [f"{name}:1", "other:x"]
    assert client.images.list("other") == [image]
    assert refusal(client.images.remove, image.id)[0] == 409
    client.images.remove("other:x")
    assert "is using it" in refusal(client.images.remove, f"{name}:1")[1]
    client.containers.prune()
    client.images.remove(f"{name}:1")
    assert refusal(client.images.get, f"{name}:1") == (404, f"No such image: {name}:1")


def test_commit_save_and_load(engine):
    container = engine.sleeper(environment={"A": "a"})
    container.exec_run(["sh", "-c", "echo made >/made"])
    container.commit("saved", "1", changes='CMD ["sh", "-c", "cat /made; echo $A"]')
    container.stop()
    assert engine.command("commit", container.id, "saved:2").returncode == 0
    saved = engine.command("save", "saved:1", "saved:2", text=False).stdout
    with Engine() as other:
        assert sorted(image.tags for image in other.client.images.load(saved)) == [["saved:1"], ["saved:2"]]
        assert other.client.containers.run("saved:1") == b"made\na\n"
        assert refusal(other.client.images.load, b"no archive" * 1000)[0] == 400


def test_a_build_has_a_cache_that_goes_with_its_image(tmp_path):
    (tmp_path / "a").write_text("a")
    (tmp_path / "Dockerfile").write_text("FROM busybox\nARG B\nCOPY a /\nRUN echo $B >>/a\nCMD cat /a")
    with Engine() as engine:
        before = engine.daemon.kept()
        assert "[4/5] RUN" in engine.command("build", "-t=it", "--build-arg=B=b", tmp_path).stdout
        image, lines = engine.client.images.build(path=str(tmp_path), buildargs={"B": "b"})
        assert (image.tags, str(list(lines)).count("from the cache")) == (["it:latest"], 2)
        assert engine.client.containers.run("it", remove=True) == b"ab\n"
        assert len(engine.client.images.list()) == 2
        engine.client.images.remove("it")
        wait_until(lambda: engine.daemon.kept() == before, "nothing is left of the build")


def test_a_full_cache_makes_room_for_a_build():
    with Engine("system.snapshots = 6") as engine:
        for number in range(6):
            image = engine.build(f"FROM busybox\nRUN echo {number} >/a\nRUN cp /a /b")
            assert engine.client.containers.run(image, "cat /b", remove=True) == b"%d\n" % number


def test_failed_and_stopped_builds(engine):
    with pytest.raises(docker.errors.BuildError, match="line 2: RUN exit 3: it exited with code 3"):
        engine.build("FROM busybox\nRUN exit 3")
    assert refusal(engine.build, "FROM busybox\nINSTALL a") == (
        400,
        "Dockerfile: line 2: INSTALL a: there is no instruction INSTALL",
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker", "build", "-"], env=os.environ | engine.variables, **pipes) as building:
        building.stdin.write(b"FROM busybox\nRUN echo started; sleep 1000")
        building.stdin.close()
        assert b"started\n" in building.stdout
        building.kill()
    wait_until(lambda: not engine.sessions(), "the step has been stopped")


def test_a_context_reads_and_writes_nothing_of_the_hosts(engine, tmp_path):
    (tmp_path / "secret").write_text("FROM busybox")

    def build(*entries):
        return engine.client.images.build(fileobj=io.BytesIO(layer(*entries)), custom_context=True)

    assert "Cannot locate" in refusal(build, link("Dockerfile", tmp_path / "secret"))[1]
    assert refusal(build, link("out", tmp_path), entry("out/added"))[0] == 400
    assert refusal(build, entry("hard", type=tarfile.LNKTYPE, linkname=str(tmp_path / "secret")))[0] == 400
    with pytest.raises(docker.errors.BuildError, match="is not there"):
        build(link("out", tmp_path), folder("../up"), entry("Dockerfile", b"FROM busybox\nCOPY out/secret /"))
    assert os.listdir(tmp_path) == ["secret"]


def test_the_operators_images_can_be_used_and_not_changed(engine, tmp_path):
    file = archive(tmp_path / "image.tar", [busybox()], ["team/base:1"], Cmd=["echo", "shared"])
    assert nscell("env", "create", "common", "--image", file, "--socket", engine.daemon.socket).returncode == 0
    client = engine.client
    assert client.containers.run("team/base:1") == client.containers.run("common") == b"shared\n"
    assert "operator's" in refusal(client.images.remove, "team/base:1")[1]
    assert client.images.get("common").tag("mine")
    assert client.containers.run("mine") == b"shared\n"


def test_a_build_leaves_out_an_ignored_dockerfile(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM busybox\nCOPY . /all\nCMD ls -A /all")
    (tmp_path / ".dockerignore").write_text("Dockerfile\n.*\n")
    (tmp_path / "kept").touch()
    assert client.containers.run(client.images.build(path=str(tmp_path))[0]) == b"kept\n"
