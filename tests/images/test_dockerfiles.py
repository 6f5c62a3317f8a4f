"""Building a Dockerfile: each instruction, the cache, failures, and what a Dockerfile cannot reach."""

import gzip
import os
import signal
import subprocess
import tarfile
import textwrap

import pytest
from harness import NSCELL, nscell, wait_until
from images import Registry, Store, busybox, digest, entry, folder, layer, link


@pytest.fixture
def context(tmp_path):
    (tmp_path / "context").mkdir()
    return tmp_path / "context"


def write(context, dockerfile, files=None):
    for name, content in {"Dockerfile": textwrap.dedent(dockerfile).lstrip(), **(files or {})}.items():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return context / "Dockerfile"


@pytest.fixture(params=["store", "snapshots"])
def build(host, context, request):
    """Builds the image "it", as the operator does or as anybody can, and returns what the command has shown."""

    def forget():
        host.env("remove", "it")
        if it := described(host):
            host.result("snapshot_update", snapshot=it["snapshot"], untag=["it"])

    def build(dockerfile, files=None, *args, fails=False):
        forget()
        command = ["env", "create", "it"] if request.param == "store" else ["snapshots", "build", "--tag=it"]
        done = nscell(*command, "--dockerfile", write(context, dockerfile, files), *args, "--socket", host.socket)
        assert (done.returncode, bool(described(host))) == ((125, False) if fails else (0, True)), done.stderr
        assert host.result("session_list")["sessions"] == []
        wait_until(lambda: not os.listdir(host.store / "tmp"), "nothing is left of the build")
        return done.stderr

    yield build
    forget()
    for snapshot in host.result("snapshot_list")["snapshots"]:
        host.result("snapshot_remove", snapshot=snapshot["snapshot"])


def described(host):
    return next(iter(host.result("snapshot_list", snapshot="it", images=True)["snapshots"]), None)


def test_users_folders_variables_and_arguments(host, build):
    dockerfile = r"""
        ARG BASE=team/base:1 WHO=nobody
        FROM $BASE
        ARG WHO
        ARG UNSET FALLBACK=${UNSET:-default}
        ENV A="x y" B=$A \
            # a comment
            C=$FALLBACK
        ENV OLD the "older" form of $A
        RUN mkdir -p /home/app && chown app /home/app && echo "$WHO ${BASE:-hidden} $HOME" > /seen
        USER app
        WORKDIR /home
        WORKDIR app/work
        RUN ["touch", "$A"]
        SHELL ["/bin/sh", "-ec"]
        RUN false || id -un > who
        LABEL a.b="c d"
        EXPOSE 80 53/udp
        VOLUME ["/data"]
        STOPSIGNAL SIGINT
        HEALTHCHECK --interval=1m30s --retries=2 CMD true
        CMD serve $A
        ENTRYPOINT ["start"]
    """
    assert "] WORKDIR /home\n" in build(dockerfile, {}, "--build-arg", "WHO=me")
    shown = host.system("it", 'cat /seen who; id -un; pwd; stat -c "%n %u:%g" . *; echo "$A|$B|$C|$OLD|$WHO"')
    assert shown.splitlines() == [
        *["me hidden /root", "app", "app", "/home/app/work", ". 1000:1001", "$A 1000:1001", "who 1000:1001"],
        "x y||default|the older form of x y|",
    ]
    assert {**described(host)["config"], "Env": None} == {
        "User": "app",
        "WorkingDir": "/home/app/work",
        "Env": None,
        "Entrypoint": ["start"],
        "Cmd": ["/bin/sh", "-ec", "serve $A"],
        "Shell": ["/bin/sh", "-ec"],
        "Labels": {"a.b": "c d"},
        "ExposedPorts": {"80/tcp": {}, "53/udp": {}},
        "Volumes": {"/data": {}},
        "StopSignal": "SIGINT",
        "Healthcheck": {"Test": ["CMD-SHELL", "true"], "Interval": 90 * 10**9, "Retries": 2},
        "OnBuild": [],
    }
    assert not described(host).get("shared") or host.sh("it", "echo $A") == "x y\n"


def test_every_kind_of_change_outlasts_its_step(host, build):
    dockerfile = """
        FROM base
        RUN mkdir -p /d/moved /d/gone /d/emptied
        RUN cd /d && seq 9000 | tee moved/big gone/a emptied/a chmodded renamed >removed
        RUN cd /d && mv moved there && rm -r gone emptied removed && mkdir emptied
        RUN cd /d && chmod 4750 chmodded && mv renamed named
        RUN cd /d && chown 7:8 named && ln named twin && mkfifo pipe && ln -s nowhere link && touch -d @5 there/big
        RUN chmod 666 /etc/hosts && cmp /d/there/big /d/named && cmp /d/chmodded /d/twin; sleep 1000 &
        FROM base
        COPY --from=0 /d /copy
        FROM scratch
        COPY --from=1 / /
    """
    script = "find . -mindepth 1 | sort | xargs stat -c '%n %A %u:%g'; stat -c %Y */big"
    script += "; cat */big named chmodded | wc -l"
    wanted = [
        *["./chmodded -rwsr-x--- 0:0", "./emptied drwxr-xr-x 0:0", "./link lrwxrwxrwx 0:0", "./named -rw-r--r-- 7:8"],
        *["./pipe prw-r--r-- 0:0", "./there drwxr-xr-x 0:0", "./there/big -rw-r--r-- 0:0", "./twin -rw-r--r-- 7:8"],
        *["5", "27000"],
    ]
    build(dockerfile)
    assert host.system("it", script, cwd="/copy").splitlines() == wanted
    build(dockerfile.replace("FROM base", "FROM base AS First", 1), {}, "--target", "first")
    assert host.system("it", script + "; stat -c %h twin", cwd="/d").splitlines() == [*wanted, "2"]


def test_copy_and_add(host, build, context):
    packed = gzip.compress(layer(folder("top"), entry("top/inner", b"i", uid=5)))
    files = {name: name for name in ["a.txt", "b.txt", "c d", "src/keep.py", "src/x.pyc", "logs/old", "logs/kept"]}
    files |= {".dockerignore": "**/*.pyc\nlogs\n!logs/kept\n.*\nDockerfile", "packed.tgz": packed}
    (context / "alias").symlink_to("a.txt")
    dockerfile = """
        FROM base
        RUN mkdir -p /out/real && ln -s real /out/linked
        WORKDIR /out
        COPY a.txt renamed
        COPY *.txt none-* many/
        COPY ["c d", "linked"]
        COPY --chown=app:staff --chmod=600 alias owned/file
        COPY --link src code
        ADD packed.tgz unpacked
        COPY . all/
    """
    build(dockerfile, files)
    found = host.system("it", "find . ! -type d | sort | tr '\\n' ,; stat -c '%u:%g %a %F' owned/file unpacked/top/*")
    assert found.replace("./", "") == (
        "all/a.txt,all/alias,all/b.txt,all/c d,all/logs/kept,all/packed.tgz,all/src/keep.py,code/keep.py,"
        "linked,many/a.txt,many/b.txt,owned/file,real/c d,renamed,unpacked/top/inner,"
        "1000:50 600 regular file\n5:0 644 regular file\n"
    )
    for line, cause in [
        ("COPY src/x.pyc /", "because .dockerignore names it"),
        ("COPY absent /", "absent is not there"),
        ("COPY a.txt b.txt /file", "must end with a /"),
        ("COPY --chown=stranger a.txt /", "/etc/passwd has no stranger"),
    ]:
        shown = build(f"FROM base\n{line}", fails=True)
        assert f"line 2: {line}" in shown and cause in shown


def test_heredocs(host, build):
    dockerfile = """
        FROM base
        ARG WORD=word
        RUN <<EOF
        mkdir /out
        # A comment, and an empty line.

        echo one > /out/1
        EOF
        RUN cat <<A >/out/2 && cat <<-'B' >/out/3
        $WORD
        A
        \t$WORD
        \tB
        RUN <<EOF
        #!/bin/awk -f
        BEGIN { print "awk" > "/out/4" }
        EOF
        COPY <<5 <<"6" /out/
        "$WORD"
        5
        $WORD
        6
    """
    build(dockerfile)
    assert host.system("it", "cat /out/*").split() == ["one", "word", "$WORD", "awk", '"word"', "$WORD"]


def test_only_needed_stages_are_built_and_a_base_may_have_triggers(host, build):
    dockerfile = """
        FROM base AS unused
        RUN false
        FROM base AS parent
        ENV FROM=parent
        CMD ["old"]
        ONBUILD RUN echo $FROM > /triggered
        FROM parent
        ENTRYPOINT ["new"]
        COPY --from=team/base:1 /etc/group /groups
        RUN --mount=type=cache,target=/var/cache/x --network=none touch /var/cache/x/dropped /kept
    """
    assert "[8/8] RUN --mount" in build(dockerfile)
    assert host.system("it", "cat /triggered; ls /groups /kept; find /var -type f") == "parent\n/groups\n/kept\n"
    assert described(host)["config"]["Cmd"] is None


def test_a_cache_mount_has_the_owner_and_mode_that_it_names(host, build):
    mount = "--mount=type=cache,target=/cache,uid=$ID,gid=8,mode=0750"
    assert "7:8 750" in build(f"FROM base\nARG ID=7\nUSER 7\nRUN {mount} touch /cache/x && stat -c '%u:%g %a' /cache")
    assert host.system("it", "test -e /cache || echo gone") == "gone\n"


def test_the_cache_repeats_only_what_has_changed(host, build, context):
    dockerfile = "FROM base\nRUN head -c 9 /dev/urandom | md5sum >/random\nCOPY a /\nARG N\nRUN echo $N | cat /a - >/b"

    def built(*args):
        cached = build(dockerfile, {}, *args).count("from the cache")
        return cached, *host.system("it", "cat /b /random").split()[:2]

    (context / "a").write_text("a")
    *_, random = built()
    os.utime(context / "a", (0, 0))
    assert built() == (3, "a", random)
    assert built("--build-arg", "N=1") == (2, "a1", random)
    (context / "a").write_text("b")
    assert built() == (1, "b", random)
    (context / "a").chmod(0o755)
    assert built()[0] == 1
    assert host.env("prune").returncode == 0
    assert built() == (3, "b", random)
    cached, _, again = built("--no-cache")
    assert (cached, again != random) == (0, True)


def test_a_failure_names_the_line_and_shows_the_output(fresh, context):
    fresh.load_image("base")
    before = fresh.contents()
    file = write(context, "FROM base\nRUN touch /made\n\nRUN cat; echo said; echo cried >&2; \\\n exit 3\nRUN true")
    shown = fresh.env("create", "it", "--dockerfile", file).stderr
    assert "\nsaid\n" in shown and "\ncried\n" in shown and "[4/4]" not in shown
    assert shown.endswith(f"{file}: line 4: RUN cat; echo said; echo cried >&2; exit 3: it exited with code 3\n")
    wait_until(lambda: fresh.env("prune").returncode == 0 and fresh.contents() == before, "the cache is gone")
    file = write(context, "FROM base\nRUN head -c 30000000 /dev/urandom > /large")
    assert "exited with code 1" in fresh.refusal("--dockerfile", file, "--disk-mb", "16")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_build_that_is_stopped_leaves_nothing(host, context, how):
    host.env("prune")
    wait_until(lambda: not os.listdir(host.store / "tmp"), "the store is at rest")
    before = host.contents()
    file = write(context, "FROM base\nRUN touch /made; echo started; sleep 1000")
    command = [NSCELL, "env", "create", "stopped", "--dockerfile", file, "--socket", host.socket]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as building:
        assert b"started\n" in building.stderr
        building.send_signal(how)
    if how == signal.SIGKILL:
        wait_until(lambda: not host.result("session_list")["sessions"], "its session has ended")
        host.env("prune")
    assert (host.result("session_list")["sessions"], host.contents()) == ([], before)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUN --mount=type=secret,id=a true", "RUN --mount=type=secret is not supported"),
        ("RUN --network=host true", "RUN --network=host is not supported"),
        ("RUN --security=insecure true", "RUN --security is not supported"),
        ("COPY --parents a /", "COPY --parents is not supported"),
        ("ADD git@example.test:a.git /", "Git repository is not supported"),
        ("FROM --platform=linux/s390x base", "not linux/s390x"),
        ("COPY --from=0 a /", "must come before"),
        ("RUN cat <<EOF", "no line ends the heredoc EOF"),
        ("ENV A", "A has no value"),
        ("INSTALL a", "there is no instruction INSTALL"),
    ],
)
def test_what_is_not_supported_is_refused_before_any_step(context, line, cause):
    done = nscell("env", "create", "it", "--check", "--dockerfile", write(context, f"FROM base\nRUN true\n{line}"))
    assert (done.returncode, done.stdout, "line 3: " in done.stderr, cause in done.stderr) == (125, "", True, True)


def test_a_copy_reads_and_writes_nothing_of_the_hosts(host, build, context, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    (context / "absolute").symlink_to(tmp_path / "secret")
    (context / "up").symlink_to("..")
    for source in "../secret", "absolute", "up/secret", str(tmp_path / "secret"):
        assert "is not there" in build(f"FROM base\nCOPY {source} /", fails=True)
    assert "is not there" in build(
        f"FROM base\nRUN ln -s {tmp_path} /l\nFROM base\nCOPY --from=0 /l/secret /", fails=True
    )
    packed = layer(link("out", tmp_path), entry("out/added"), entry("device", type=tarfile.CHRTYPE))
    build(f"FROM base\nRUN ln -s {tmp_path} /l\nCOPY a /l/secret\nADD packed.tar /", {"a": "a", "packed.tar": packed})
    assert host.system("it", f"ls {tmp_path}; ls /device 2>&- || cat /l/secret") == "added\nsecret\na"
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "secret").read_text()) == (["context", "secret"], "the host's")


def test_a_build_reaches_only_what_the_operator_lists(tmp_path, context):
    with Registry().serving() as granted, Registry().serving() as other:
        granted.blobs["file"] = other.blobs["file"] = b"served"
        granted.push("1", [busybox()])
        with Store(tmp_path, f'network.allow = ["{granted.name}"]') as host:

            def build(name, lines):
                return host.env("create", name, "--dockerfile", write(context, f"FROM {granted.name}/a:1\n{lines}"))

            add = f"ADD --checksum={digest(b'served')} http://{granted.name}/file /got/"
            done = build("it", f"{add}\nRUN wget -O /got/too http://{granted.name}/file")
            assert done.returncode == 0, done.stderr
            assert host.system("it", "cat /got/file /got/too; env | grep -ci proxy || true") == "servedserved0\n"
            for lines, cause in [
                (f"ADD http://{other.name}/file /", "network.allow"),
                ("RUN echo Could not resolve host; false", "network.allow"),
                (f"RUN wget http://{other.name}/file", "exited with code 1"),
                (f"RUN --network=none wget http://{granted.name}/file", "exited with code 1"),
                (f"ADD --checksum={digest(b'')} http://{granted.name}/file /", "checksum is"),
            ]:
                assert cause in build("bad", lines).stderr
        assert (other.asked, sum("/manifests/" in path for path in granted.asked)) == ([], 1)


def test_a_system_session_gets_an_image_whole(host):
    large = os.urandom(9000)
    files = [
        entry("root/.bashrc", b"rc", mode=0o600),
        folder("testbed", uid=1000, gid=50, mode=0o2770),
        entry("testbed/one", large, uid=1000, mode=0o4711, mtime=7),
        entry("testbed/two", large, uid=1 << 20),
        entry("testbed/hard", type=tarfile.LNKTYPE, linkname="testbed/two"),
    ]
    host.load_image("whole", layer(*files), tags=["a/whole:1"], User="app", WorkingDir="/testbed")
    script = "id -un; stat -c '%n %a %u:%g %h %Y' . *; gzip -k one && echo >> one && wc -c < two"
    assert host.system("a/whole:1", script).splitlines() == [
        *["app", ". 2770 1000:50 2 0", "hard 644 65534:0 2 0", "one 4711 1000:0 1 7", "two 644 65534:0 2 0", "9000"]
    ]
    assert host.system("whole", "cat /root/.bashrc; wc -c < one", user="root") == "rc9000\n"


def test_a_step_has_a_system_sessions_cap_on_transfer(tmp_path, context):
    with Registry().serving() as server:
        server.blobs |= {"small": bytes(2 << 20), "large": bytes(4 << 20)}
        with Store(tmp_path, f'[network]\nallow = ["{server.name}"]\ntransfer_mb = 1\nsystem_transfer_mb = 3') as host:
            host.load_image("base")
            for name, code in ("small", 0), ("large", 125):
                file = write(context, f"FROM base\nRUN wget -q -O /dev/null http://{server.name}/{name}")
                assert host.env("create", name, "--dockerfile", file).returncode == code
            with host.session(environment="base", open_network=True) as run:
                assert (
                    "network.transfer_mb" in run(f"wget -q -O /dev/null http://{server.name}/small", "sh")["limits_hit"]
                )


def test_a_step_waits_for_room(tmp_path, context):
    with Store(tmp_path, "scheduler.memory_mb = 1024") as host:
        host.load_image("base")
        file = write(context, "FROM base\nRUN true")
        command = [NSCELL, "env", "create", "it", "--dockerfile", file, "--socket", host.socket]
        with host.session(limits={"memory_mb": 512}):
            building = subprocess.Popen(command, stderr=subprocess.PIPE)
            assert any(b"waiting" in line for line in building.stderr)
        building.communicate()
        assert building.returncode == 0
