name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The tests need root on Debian 12, and make namespaces, cgroups and loop devices.
    container:
      image: rust:1-bookworm
      options: --privileged --cgroupns=private --init --volume /dev:/dev --volume /var/tmp --volume /tmp
    steps:
      - uses: actions/checkout@v4
      - name: Leave the container's top cgroup free for the daemons under test
        run: |
          mkdir /sys/fs/cgroup/job
          while read -r pid; do echo "$pid" >/sys/fs/cgroup/job/cgroup.procs || true; done </sys/fs/cgroup/cgroup.procs
          echo '+cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: .ci/run

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install --yes debhelper python3-venv rpm
      - run: packaging/build packages
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: packages
