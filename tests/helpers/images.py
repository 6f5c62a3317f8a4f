"""Small images, a daemon with a store for them, and a registry on loopback that misbehaves on request."""

import contextlib
import functools
import gzip
import hashlib
import http.server
import io
import json
import ssl
import subprocess
import tarfile
import threading
from pathlib import Path

from environments import Host, tar

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
ARCHITECTURE = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def entry(name, data=b"", **attributes):
    """A file, or with `type` anything else."""
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(data), 0o755 if attributes.get("type") == tarfile.DIRTYPE else 0o644
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, data


def folder(name, **attributes):
    return entry(name, type=tarfile.DIRTYPE, **attributes)


def link(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def layer(*entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


@functools.cache
def busybox():
    """A layer with a shell, the usual commands and two users."""
    commands = set(subprocess.check_output(["/bin/busybox", "--list"], text=True).split()) - {"busybox"}
    return layer(
        entry("bin/busybox", Path("/bin/busybox").read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "busybox") for name in sorted(commands)),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\napp:x:1001:\nstaff:x:50:\n"),
        folder("root", mode=0o700),
        folder("tmp", mode=0o1777),
    )


def configuration(layers, architecture=ARCHITECTURE, **config):
    rootfs = {"type": "layers", "diff_ids": [digest(each) for each in layers]}
    fields = {"os": "linux", "architecture": architecture, "config": {"Env": ["PATH=/bin"]} | config, "rootfs": rootfs}
    return json.dumps(fields).encode()


def archive(path, layers, tags=(), **config):
    """As `docker save` writes it."""
    files = {f"{index}.tar": each for index, each in enumerate(layers)}
    manifest = json.dumps([{"Config": "config.json", "RepoTags": list(tags), "Layers": list(files)}]).encode()
    path.write_bytes(tar(files | {"config.json": configuration(layers, **config), "manifest.json": manifest}))
    return path


class Store(Host):
    def __init__(self, top, config="", **options):
        self.top, self.store = top, top / "environments/.storage/v1"
        super().__init__(top / "environments", config, **options)

    def load_image(self, name, *layers, args=(), **config):
        """With busybox beneath."""
        return self.create(name, "--image", archive(self.top / "image.tar", [busybox(), *layers], **config), *args)

    def refusal(self, *args, **options):
        """What a failing `env create` says. It must leave nothing."""
        before = self.contents()
        done = self.env("create", "refused", *args, **options)
        assert (done.returncode, self.contents()) == (125, before), done.stderr
        return done.stderr

    def sh(self, name, script):
        result = self.run(script, "sh", environment=name)
        assert result["status"] == "ok", result
        return result["stdout"]

    def system(self, name, script, **options):
        """What the script prints in a system session."""
        with self.session(environment=name, system=True, **options) as run:
            result = run(script, "sh")
        assert result["status"] == "ok", result
        return result["stdout"]

    def listed(self):
        return {each["name"]: each for each in json.loads(self.env("list", "--json").stdout)}

    def contents(self):
        return sorted(self.store.glob("*/*"))

    def disk(self):
        return int(subprocess.check_output(["du", "-sB1", self.dir]).split()[0])


class Registry(http.server.ThreadingHTTPServer):
    """`meddle(handler)` sees each request first, and returns true if it has answered."""

    def __init__(self, certificate=None, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.name, self.blobs, self.asked = f"{host}:{self.server_port}", {}, []
        self.meddle = lambda handler: False

    def add(self, data, **fields):
        self.blobs[digest(data)] = data
        return {"digest": digest(data), "size": len(data), **fields}

    def tag(self, tag, document):
        self.blobs[tag] = json.dumps(document).encode()
        return self.add(self.blobs[tag], mediaType=MANIFEST)

    def push(self, tag, layers, compress=lambda data: gzip.compress(data, 1, mtime=0), **config):
        config = self.add(configuration(layers, **config))
        return self.tag(tag, {"config": config, "layers": [self.add(compress(each)) for each in layers]})

    def handle_error(self, *_):
        pass

    @contextlib.contextmanager
    def serving(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()


class Handler(http.server.BaseHTTPRequestHandler):
    # Every line of a TLS greeting is read as it comes, as a real server's would be.
    def handle(self):
        if isinstance(self.request, ssl.SSLSocket) or self.rfile.peek(1)[:1] == b"G":
            super().handle()

    def do_GET(self):
        self.server.asked.append(self.path)
        self.blob = self.server.blobs.get(self.path.rpartition("/")[2])
        if not self.server.meddle(self):
            self.answer(404) if self.blob is None else self.answer(200, self.blob)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)
        return True

    def log_message(self, *_):
        pass
