"""Containers, through Docker's own SDK and command."""

import io
import os
import socket
import tarfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import docker
import pytest
from docker_engine import Engine, refusal
from harness import PATIENCE, wait_until
from images import entry, folder, layer


def state(container):
    container.reload()
    return container.attrs["State"]


@pytest.mark.parametrize(
    ("words", "code", "stdout", "stderr"),
    [
        (["busybox", "sh", "-c", "echo out; echo err >&2; exit 3"], 3, "out\n", "err\n"),
        (["-i", "busybox", "wc", "-c"], 0, "3000000\n", ""),
        (["busybox", "wc", "-c"], 0, "0\n", ""),
        (["-t", "busybox", "sh", "-c", "test -t 1 && echo terminal >&2"], 0, "terminal\n", ""),
        (
            ["-u", "app", "-w", "/made", "-e", "A=b c", "busybox", "sh", "-c", "id -u; pwd; echo $A"],
            0,
            "1000\n/made\nb c\n",
            "",
        ),
        (["--entrypoint", "echo", "busybox"], 0, "\n", ""),
        (["busybox", "sh", "-c", "kill -SEGV $$"], 139, "", ""),
        (["busybox", "absent"], 127, "", "not found"),
        (["busybox", "/etc/passwd"], 126, "", "permission denied"),
        (["--privileged", "busybox", "true"], 125, "", "--privileged"),
        (["--cap-add", "SYS_ADMIN", "busybox", "true"], 0, "", "SYS_ADMIN is left out"),
    ],
)
def test_docker_run(engine, words, code, stdout, stderr):
    done = engine.command("run", "--rm", *words, input="abc" * 1_000_000)
    assert (done.returncode, done.stdout) == (code, stdout) and stderr in done.stderr, done.stderr
    assert engine.sessions() == []


def test_a_life_with_pauses_stops_and_restarts(client):
    script = "echo up >>/log; trap 'echo down >>/log; exit 7' TERM; echo ready; sleep 1000 & wait"
    container = client.containers.create("busybox", ["sh", "-c", script], name="life", labels={"a": "b"})
    assert (container.status, client.containers.list()) == ("created", [])
    container.start()
    assert next(container.logs(stream=True)) == b"ready\n"
    container.pause()
    assert state(container)["Paused"] and refusal(container.exec_run, "true")[0] == 409
    container.unpause()
    assert refusal(container.remove)[0] == refusal(client.containers.create, "busybox", name="life")[0] == 409
    container.stop()
    assert (container.wait()["StatusCode"], state(container)["Status"]) == (7, "exited")
    assert refusal(container.exec_run, "true")[0] == refusal(container.kill)[0] == 409
    assert client.containers.list(all=True, filters={"label": "a=b", "exited": 7}) == [container]
    assert client.containers.list(all=True, filters={"label": "a=c"}) == []
    container.restart()
    wait_until(lambda: container.logs() == b"ready\n" * 2, "it is up again")
    assert container.exec_run("cat /log").output == b"up\ndown\nup\n"
    container.kill()
    assert state(container)["ExitCode"] == 137
    container.remove()
    assert refusal(client.containers.get, "life") == (404, "No such container: life")


def test_the_end_of_the_main_program_ends_the_others(client):
    container = client.containers.run("busybox", ["sh", "-c", "until [ -e /go ]; do sleep 0.01; done"], detach=True)
    assert container.exec_run(["sh", "-c", "touch /go; sleep 1000"]).exit_code == 137


def test_a_program_that_ignores_the_signal_is_killed(client):
    container = client.containers.run("busybox", ["sh", "-c", "trap '' TERM; echo; sleep 1000"], detach=True)
    next(container.logs(stream=True))
    container.stop(timeout=1)
    assert state(container)["ExitCode"] == 137


def test_a_signal_goes_to_the_command_alone(client):
    script = "trap : TERM; sh -c 'echo on; until [ -e /go ]; do sleep 0.1; done; echo saved'; echo $?"
    container = client.containers.run("busybox", ["sh", "-c", script], detach=True)
    next(container.logs(stream=True))
    container.kill("TERM")
    container.exec_run(["touch", "/go"])
    assert (container.wait()["StatusCode"], container.logs()) == (0, b"on\nsaved\n0\n")


def test_a_commit_leaves_volumes_out(engine):
    script = "echo a | tee /data/secret /scratch/secret /kept"
    assert engine.command("run", "--name=v", "-v/data", "--tmpfs=/scratch", "busybox", "sh", "-c", script).stdout
    image = engine.client.containers.get("v").commit()
    assert engine.client.containers.run(image, ["sh", "-c", "cat /data/secret /scratch/secret /kept; true"]) == b"a\n"


def test_exec(engine):
    container = engine.sleeper(environment={"A": "a"})
    script = "echo $A $B; pwd; id -un >&2; exit 9"
    done = container.exec_run(["sh", "-c", script], environment={"B": "b"}, workdir="/tmp", user="app", demux=True)
    assert done == (9, (b"a b\n/tmp\n", b"app\n"))
    assert container.exec_run("stty size", tty=True).output == b"24 80\r\n"
    assert [container.exec_run(*each).exit_code for each in [["absent"], ["/etc"]]] == [127, 126]
    assert (
        container.exec_run("true", workdir="/absent").exit_code == container.exec_run("true", user="x").exit_code == 126
    )
    assert engine.command("exec", "-i", container.id, "tr", "a", "b", input="aa").stdout == "bb"


def test_no_output_is_lost_however_soon_it_comes_or_late_it_is_read(engine):
    container = engine.sleeper()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: container.exec_run("echo a").output, range(200))) == {b"a\n"}
    stream = container.exec_run("head -c 30000000 /dev/zero", stream=True).output
    first = next(stream)
    # Longer than the daemon waits for an ordinary reader.
    time.sleep(6)
    assert len(first) + sum(map(len, stream)) == 30_000_000


def test_logs(client):
    container = client.containers.run("busybox", ["sh", "-c", "seq 3; sleep 0.2; echo e >&2; printf 4"], detach=True)
    assert sorted(container.logs(stream=True, follow=True)) == [b"1\n", b"2\n", b"3\n", b"4", b"e\n"]
    assert [container.logs(stderr=False, tail=count) for count in (0, 2, "all")] == [b"", b"3\n4", b"1\n2\n3\n4"]
    assert container.logs(stdout=False, timestamps=True).endswith(b"Z e\n")
    assert container.logs(since=int(time.time()) + 60) == b""


def test_files_go_both_ways_in_every_state(engine, tmp_path):
    container = engine.client.containers.create("busybox", ["true"])
    assert container.put_archive("/tmp", layer(folder("d"), entry("d/a.txt", b"a", uid=5, mode=0o751)))
    container.start()
    container.wait()
    stream, about = container.get_archive("tmp/d/a.txt")
    (member,) = tarfile.open(fileobj=io.BytesIO(b"".join(stream)))
    assert (member.name, member.uid, about["mode"], about["size"]) == ("a.txt", 5, 0o751, 1)
    assert refusal(container.get_archive, "/absent")[0] == refusal(container.put_archive, "/absent", layer())[0] == 404
    (tmp_path / "large").write_bytes(large := os.urandom(20 << 20))
    assert engine.command("cp", tmp_path / "large", f"{container.id}:/tmp/d/b").returncode == 0
    assert engine.command("cp", f"{container.id}:/tmp/d/.", tmp_path / "new").returncode == 0
    assert (sorted(os.listdir(tmp_path / "new")), (tmp_path / "new/b").read_bytes()) == (["a.txt", "b"], large)
    wait_until(lambda: engine.sessions()[0]["put_away"], "the stopped container holds no memory")


def test_limits_hold(engine):
    container = engine.sleeper(mem_limit="64m", nano_cpus=500_000_000, pids_limit=20, storage_opt={"size": "32M"})
    limits = engine.sessions()[0]["limits"]
    assert [limits[name] for name in ("memory_mb", "cpus", "pids", "disk_mb")] == [64, 0.5, 20, 32]
    assert b"No space" in container.exec_run("dd if=/dev/zero of=/full bs=1M count=40").output
    hog = engine.client.containers.run("busybox", ["tail", "/dev/zero"], mem_limit="32m", detach=True)
    assert (hog.wait()["StatusCode"], state(hog)["OOMKilled"]) == (137, True)
    assert refusal(engine.sleeper, mem_limit="1000g")[0] == 403


@pytest.mark.parametrize(
    ("options", "status", "named"),
    [
        ({"privileged": True}, 403, "--privileged"),
        ({"devices": ["/dev/null:/dev/x"]}, 403, "--device"),
        ({"device_requests": [docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])]}, 403, "--gpus"),
        ({"network_mode": "host"}, 403, "--network host"),
        ({"pid_mode": "host"}, 403, "--pid"),
        ({"ipc_mode": "host"}, 403, "--ipc"),
        ({"volumes": ["/etc:/x"]}, 403, "has not listed it"),
        ({"volumes": ["named:/x"]}, 400, "named volumes"),
        ({"read_only": True}, 400, "ReadonlyRootfs"),
        ({"sysctls": {"a": "b"}}, 400, "Sysctls"),
        ({"restart_policy": {"Name": "always"}}, 400, "RestartPolicy"),
        ({"ports": {"53/udp": None}}, 400, "TCP"),
        ({"platform": "linux/s390x"}, 400, "platform"),
        ({"network": "absent"}, 404, "absent"),
        ({"name": "a/b"}, 400, "name"),
    ],
)
def test_what_is_not_given_is_refused_by_name(engine, options, status, named):
    code, message = refusal(engine.client.containers.create, "busybox", **options)
    assert (code, named in message, engine.sessions()) == (status, True, []), message


def server(client, **options):
    script = "echo served >/tmp/index.html; httpd -h /tmp; echo; sleep 1000"
    container = client.containers.run("busybox", ["sh", "-c", script], detach=True, **options)
    next(container.logs(stream=True))
    container.reload()
    return container


def test_a_port_is_published_on_loopback_for_its_user(client):
    container = server(client, ports={"80/tcp": None})
    (binding,) = container.ports["80/tcp"]
    address = binding["HostIp"], int(binding["HostPort"])
    assert urllib.request.urlopen(f"http://127.0.0.1:{address[1]}").read() == b"served\n"
    assert "port is already allocated" in refusal(server, client, ports={"80/tcp": address[1]})[1]
    os.seteuid(1234)
    try:
        stranger = socket.create_connection(address, PATIENCE)
    finally:
        os.seteuid(0)
    assert stranger.recv(1) == b""
    container.stop()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_containers_of_a_network_reach_each_other_by_name(client):
    network = client.networks.create("net")
    web = server(client, name="web", network="net")
    assert client.containers.run("busybox", "wget -qO- http://web", network="net") == b"served\n"
    for mode in "none", "bridge":
        with pytest.raises(docker.errors.ContainerError, match="bad address"):
            client.containers.run("busybox", "wget -qO- http://web", network_mode=mode)
    assert refusal(network.remove)[0] == 403
    web.stop()
    network.remove()


def test_a_health_check(engine):
    container = engine.sleeper(healthcheck={"test": "test -e /well", "interval": 20_000_000, "retries": 2})
    wait_until(lambda: state(container).get("Health", {}).get("Status") == "unhealthy", "it is found unhealthy")
    container.exec_run("touch /well")
    wait_until(lambda: state(container)["Health"]["Status"] == "healthy", "it is found healthy")


def test_containers_outlive_the_gateway_and_their_files_the_daemon():
    with Engine() as engine:
        running, stopped = server(engine.client, ports={"80/tcp": None}), engine.sleeper(name="stopped")
        stopped.stop()
        engine.gateway.process.kill()
        engine.gateway.__exit__()
        engine.start_gateway()
        assert (state(running)["Status"], state(stopped)["ExitCode"]) == ("running", 143)
        assert urllib.request.urlopen(f"http://127.0.0.1:{running.ports['80/tcp'][0]['HostPort']}").status == 200
        started = engine.client.api.exec_create(running.id, ["sh", "-c", "echo kept >/kept; echo; sleep 1000"])
        next(output := engine.client.api.exec_start(started, stream=True))
        engine.daemon.stop()
        engine.daemon.start()
        assert b"nscell: " in b"".join(output) and refusal(engine.client.api.exec_inspect, started)[0] == 500
        assert running.wait()["StatusCode"] == 255
        running.start()
        assert running.exec_run("cat /kept").output == b"kept\n"


def test_a_container_that_nobody_uses_is_stopped_and_one_that_computes_is_not():
    with Engine("", "--docker-idle", "4") as engine:
        busy = engine.client.containers.run("busybox", ["sh", "-c", "while :; do :; done"], detach=True)
        idle = engine.sleeper()
        engine.sleeper(auto_remove=True)
        wait_until(lambda: [each["put_away"] for each in engine.sessions()] == [False, True], "the idle ones have gone")
        wait_until(lambda: "idle" in state(idle)["Error"], "the gateway knows why")
        assert state(busy)["Running"]


def test_a_container_waits_for_room_beyond_its_clients_timeout():
    with Engine("sessions.per_user = 1") as engine, ThreadPoolExecutor() as pool:
        first = engine.sleeper()
        second = pool.submit(engine.connect(timeout=14).containers.run, "busybox", "echo in")
        wait_until(lambda: "waits for room" in engine.gateway.log.read_text(), "it waits")
        time.sleep(15)
        first.stop()
        assert second.result() == b"in\n"


def test_each_user_has_containers_and_images_of_their_own(tmp_path):
    (tmp_path / "file").write_text("the host's")
    config = f'[tenants.default]\nsystem = true\n[[system.folders]]\npath = "{tmp_path}"\ntenants = ["0"]'
    with Engine(config, "--docker-group", "daemon") as engine:
        own = engine.sleeper(name="mine", volumes=[f"{tmp_path}:/given:ro"])
        assert own.exec_run("cat /given/file").output == b"the host's"

        def other(*words, group=1, **options):
            return engine.command("--config=/absent", *words, user=1234, group=group, extra_groups=[], **options)

        assert "permission denied" in other("ps", group=1234).stderr
        assert (other("ps", "-aq").stdout, other("images", "-q").stdout) == ("", "")
        assert "No such container" in other("exec", own.id, "true").stderr
        assert "system.registries" in other("run", "busybox").stderr
        assert other("load", input=(engine.folder / "image.tar").read_bytes(), text=False).returncode == 0
        assert other("run", "--name=mine", "busybox", "echo", "theirs").stdout == "theirs\n"
        assert "has not listed it" in other("run", f"-v={tmp_path}:/given:ro", "busybox").stderr
        assert engine.client.containers.list(all=True) == [own]


def test_the_socket_is_closed_to_others_by_default(engine):
    assert engine.socket.stat().st_mode & 0o777 == 0o600
