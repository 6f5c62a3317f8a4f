"""Real root file systems to run programs in. Each is made from the host's package sources once, and then kept."""

import os
import subprocess
import tempfile
from pathlib import Path

PRELUDE = r"""
apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' 'Origin: Debian' |
    sort -u >sources
apt-config dump | grep -E '^Acquire::(http|Check|Retries)' >options || true
. /etc/os-release
"""


def kept(name, script):
    """What `script` makes under that name in its working folder."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nscell-tests")
    # clients/test names it, since its tests have another home.
    cache = Path(os.environ.get("NSCELL_TEST_CACHE", usual))
    if not (cache / name).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            os.chmod(work, 0o755)
            subprocess.run(["sh", "-ec", PRELUDE + script], cwd=work, check=True, stdin=subprocess.DEVNULL)
            Path(work, name).rename(cache / name)
    return cache / name


def debian_root():
    """A small Debian with Python, only unpacked."""
    script = r"""
mmdebstrap --mode=unshare --variant=extract --include=base-files,coreutils,dash,libc-bin,python3 --aptopt=./options \
    "$VERSION_CODENAME" debian sources
echo image >debian/etc/flavour
mkdir -p debian/root/tools/bin
ln -s /usr/bin/python3 debian/root/tools/bin/python3
"""
    return kept("debian", script)


def debian_layer():
    """A tar archive of an installed Debian with apt, git, sudo and Python."""
    script = r"""
mmdebstrap --quiet --mode=unshare --variant=apt --include=git,passwd,python3,sudo --aptopt=./options \
    --dpkgopt=force-unsafe-io "$VERSION_CODENAME" installed.tar sources
"""
    return kept("installed.tar", script)
