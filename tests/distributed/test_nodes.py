"""Two nodes, each in a network namespace and with a checkpoint folder of its own."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from mattekd.storage.checkpoint import checkpoints_in
from tests.support.jobs import assert_same_training, latest
from tests.support.processes import PATIENCE, launch, metrics, train, wait_until, zero

ADDRESSES = ["10.213.0.1", "10.213.0.2"]
SSHD = "/usr/sbin/sshd"


def run(*words):
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


@pytest.fixture
def nodes(tmp_path):
    """Yield, for each node, the words that run a command on it."""
    names = [f"mattekd-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    made = []
    try:
        try:
            for name in names:
                run("ip", "netns", "add", name)
                made.append(name)
            run(
                "ip",
                "-n",
                names[0],
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "wire",
                "netns",
                names[1],
            )
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        prefixes = []
        (tmp_path / "run").mkdir()
        for node, (name, address) in enumerate(zip(names, ADDRESSES, strict=True)):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                run("ip", "-n", name, "link", "set", link, "up")
            # Each node sees its own disk under the one path.
            (disk := tmp_path / f"node{node}").mkdir()
            mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
            on_node = ["ip", "netns", "exec", name, "env", "-u", "GLOO_SOCKET_IFNAME"]
            prefixes.append([*on_node, "sh", "-c", mount, disk, tmp_path / "run"])
        (tmp_path / "hosts").write_text("".join(f"{a} slots=1\n" for a in ADDRESSES))
        yield prefixes
    finally:
        for name in made:
            run("ip", "netns", "delete", name)


def without_ssh(nodes, tmp_path):
    common = [
        "deepspeed",
        f"--hostfile={tmp_path}/hosts",
        "--no_ssh",
        "--master_addr",
        ADDRESSES[0],
    ]
    return [[*node, *common, f"--node_rank={rank}"] for rank, node in enumerate(nodes)]


def by_hand(nodes, tmp_path):
    job = ["WORLD_SIZE=2", "LOCAL_RANK=0", f"MASTER_ADDR={ADDRESSES[0]}"]
    return [
        [*node, "env", *job, f"RANK={rank}", f"GROUP_RANK={rank}", "python"]
        for rank, node in enumerate(nodes)
    ]


def through_ssh(nodes, tmp_path):
    if not (Path(SSHD).exists() and shutil.which("pdsh")):
        pytest.skip("sshd and pdsh are not installed")
    key = tmp_path / "key"
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    Path("/run/sshd").mkdir(exist_ok=True)
    passed_on = " ".join(
        f"{n}={os.environ[n]}" for n in ("OMP_NUM_THREADS", "MATTEKD_DOWNLOAD_MIRROR")
    )
    options = [
        f"AuthorizedKeysFile={key}.pub",
        "StrictModes=no",
        "PidFile=none",
        f"SetEnv={passed_on}",
    ]
    for node, address in zip(nodes, ADDRESSES, strict=True):
        log = tmp_path / f"sshd-{address}"
        server = [SSHD, "-De", "-f", os.devnull, "-h", key, f"-oListenAddress={address}"]
        launch(*node, *server, "-oPasswordAuthentication=no", *(f"-o{o}" for o in options), log=log)
        wait_until(lambda log=log: "listening" in log.read_text())
    client = (
        f"-F {os.devnull} -i {key} -oStrictHostKeyChecking=no -oUserKnownHostsFile={os.devnull}"
    )
    launcher = ["deepspeed", f"--hostfile={tmp_path}/hosts", "--no_ssh_check"]
    return [
        [
            *nodes[0],
            "env",
            f"PDSH_SSH_ARGS_APPEND={client}",
            *launcher,
            "--master_addr",
            ADDRESSES[0],
        ]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("how", [without_ssh, through_ssh])
@pytest.mark.tiny
def test_two_nodes_train_stop_and_resume(nodes, flags, stand_ins, distilling, tmp_path, how):
    flags("config", config=zero(2))
    settings = {
        "model_variant": "bimobilenet",
        "deepspeed_config": tmp_path / "config/ds.json",
        "max_steps": 2,
        "resume": "auto",
        **distilling,
    }
    launchers, log = how(nodes, tmp_path), tmp_path / "output"
    first, second = tmp_path / "node0", tmp_path / "node1"

    def train_on_both():
        for process in [
            launch(*words, "train_ds.py", *flags(**settings), log=log) for words in launchers
        ]:
            assert process.wait(PATIENCE) == 0, log.read_text()

    (second / "ckpt").mkdir()
    (second / "ckpt/STOP").touch()
    train_on_both()
    assert "2 rank(s) on 2 node(s)" in log.read_text()
    assert latest(first).state["progress"]["step"] == 1
    assert_same_training(first, second)

    shutil.rmtree(first / "ckpt")  # As if rank 0 had come back on another machine.
    if stand_ins:  # A launcher takes longer to start than these runs take.
        launchers = by_hand(nodes, tmp_path)
    train_on_both()
    assert [len(checkpoints_in(node / "ckpt")) for node in (first, second)] == [2, 2]
    assert [row["step"] for row in metrics(first)] == [0, 1]
    assert not metrics(second)

    def one_rank_a_node(rank):
        return {"LOCAL_RANK": 0, "GROUP_RANK": rank}

    # The same, unbroken, on nodes that do share a folder.
    train(flags("shared", **settings), ranks=2, environment=one_rank_a_node).succeed()
    assert_same_training(first, tmp_path / "shared")
    assert_same_training(second, tmp_path / "shared")
