"""Where gloo listens in a job of several machines, which private network namespaces stand for."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from running import exhaustive, put_text
from torch.distributed import HashStore

from leanloop.system import ranks
from leanloop.system.errors import UserError


@pytest.fixture
def meet(monkeypatch):
    """Two ranks as threads, which find only loopback. Each returns its error, if it has one."""
    monkeypatch.setattr(ranks, "_local_address", lambda host, is_own=False: None)

    def join(store, rank):
        try:
            return ranks.keep_gloo_off_loopback(ranks.Meeting(store, rank, 2))
        except UserError as error:
            return str(error)

    def on(*networks):
        monkeypatch.setattr(ranks, "_network", list(networks).pop)
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(join, [HashStore()] * 2, range(2)))

    return on


def test_machines_with_only_loopback_are_told_what_to_set(meet, monkeypatch):
    assert meet("one", "another") == [None, None]  # conftest.py has named an interface
    monkeypatch.delenv(ranks.INTERFACE)
    assert meet("one", "one") == [None, None]
    assert all("Set GLOO_SOCKET_IFNAME" in error for error in meet("one", "another"))
    assert ranks.INTERFACE not in os.environ


# Both are called localhost, and the master knows itself by that name alone. Nothing else is linked.
TWO_MACHINES = """
    set -e
    hostname localhost
    ip link set lo up
    ip link add near type veth peer name far
    ip address add 10.9.0.1/24 dev near
    ip link set near up
    [ "$1" ] || exit 0
    export WORLD_SIZE=2 MASTER_PORT=29500
    mkfifo made moved
    unshare -n sh -ec '
        echo > made; read _ < moved
        ip link set lo up; ip address add 10.9.0.2/24 dev far; ip link set far up
        RANK=1 MASTER_ADDR=10.9.0.1 exec "$@"' sh "$@" &
    read _ < made
    ip link set far netns $!
    echo > moved
    RANK=0 MASTER_ADDR=localhost "$@"
    wait $!
"""
RANK = """
    import contextlib, os, sys
    from leanloop.run.world import find_world, process_group
    with process_group(on_gpu=False) if sys.argv[1] == "train" else contextlib.nullcontext():
        assert find_world().gather(os.environ["GLOO_SOCKET_IFNAME"]) == ["near", "far"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["train", exhaustive("own")])
def test_machines_whose_names_mean_loopback_find_each_other(monkeypatch, loop):
    monkeypatch.delenv(ranks.INTERFACE)
    put_text("machines.sh", TWO_MACHINES)
    put_text("rank.py", RANK)
    # In a pid namespace, no rank outlives the test.
    command = ["unshare", "-rnup", "--kill-child", "sh", "machines.sh"]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs network namespaces and veth")
    subprocess.run([*command, sys.executable, "rank.py", loop], check=True, timeout=300)
