"""Measure training against the published code, each side in processes of its own, taking turns."""

import argparse
import multiprocessing
import os
import socket
import statistics
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import work
from work import LOOP, STEP, Side, Work


def _serve(
    pipe: Connection, prefix: Path, checkouts: tuple[Path, ...], variables: dict[str, str]
) -> None:
    os.environ.update(variables)
    work.torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    side: Side
    if not checkouts:
        side = __import__("ours").Ours(prefix)
    else:
        side = __import__("peer").Peer(prefix, *checkouts)
    while True:
        match pipe.recv():
            case "prepare", task, what:
                action = getattr(side, task)(what)
                pipe.send(work.seconds(action))  # To warm up.
            case measure:
                pipe.send(getattr(work, measure)(action))


class Ranks:
    """One side's processes. With no checkouts, they are mattekd's."""

    def __init__(self, prefix: Path, checkouts: tuple[Path, ...], ranks: int = 1, threads: int = 1):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        context, self._pipes, self._processes = multiprocessing.get_context("spawn"), [], []
        for rank in range(ranks):
            variables = job | {"WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank}
            variables = {k: str(v) for k, v in (variables | {"OMP_NUM_THREADS": threads}).items()}
            near, far = context.Pipe()
            self._processes.append(
                context.Process(target=_serve, args=(far, prefix, checkouts, variables))
            )
            self._processes[-1].start()
            self._pipes.append(near)
            far.close()

    def ask(self, *message: Any) -> Any:
        for pipe in self._pipes:
            pipe.send(message if len(message) > 1 else message[0])
        first, *_ = (pipe.recv() for pipe in self._pipes)
        return first

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.terminate()
            process.join()


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._prefix = arguments, arguments.prefix
        self._peers = {"bimobilenet": arguments.bimatting, "mobilenetv3": arguments.rvm}

    def loader(self) -> Iterator[str]:
        with self._ranks("bimobilenet") as peer, self._ranks() as ours:
            for task in ("matting_samples", "segmentation_samples"):
                times = self._times(
                    task, (peer, Work(frames=15, size=512)), (ours, Work(frames=15, size=512))
                )
                yield _row(f"{task}, 15 × 512², seconds each", *(t / work.SAMPLES for t in times))

    def step(self) -> Iterator[str]:
        for variant in self._peers:
            with self._ranks(variant) as peer, self._ranks() as ours:
                sides, what = (peer, ours), STEP._replace(variant=variant)
                yield _row(
                    f"{variant} step, seconds", *self._times("step", *((s, what) for s in sides))
                )
                yield _row(f"{variant} step, peak MiB", *(s.ask("mebibytes") for s in sides))
                for side in sides:
                    side.ask("prepare", "step", Work(variant, frames=15, size=64))
                counts = [side.ask("counts") for side in sides]
                for kind in ("operators", "kernels"):
                    yield _row(f"{variant} step, {kind} at 15 frames", *(c[kind] for c in counts))

    def compile(self) -> Iterator[str]:
        with self._ranks("bimobilenet") as peer, self._ranks() as eager, self._ranks() as compiled:
            first = compiled.ask("prepare", "step", STEP._replace(flags=("--compile",)))
            theirs, *ours = self._times("step", (peer, STEP), (eager, STEP), (compiled, None))
            for name, time in zip(("eager", "with --compile"), ours, strict=True):
                yield _row(f"bimobilenet step, {name}, seconds", theirs, time)
            yield f"| the first step with --compile, seconds | | {first:.0f} | |"

    def iteration(self) -> Iterator[str]:
        with self._ranks("bimobilenet", threads=2) as peer, self._ranks(threads=2) as ours:
            loop = LOOP._replace(workers=LOOP.workers or 1)
            times = self._times("iterations", (peer, loop), (ours, loop))
            yield _row("stage-1 iteration, seconds", *(t / loop.iterations for t in times))

    def ranks(self) -> Iterator[str]:
        with self._ranks("bimobilenet", ranks=2) as peer, self._ranks(ranks=2) as ours:
            for scope in ("global", "off"):
                what = STEP._replace(flags=(f"--sync-bn={scope}",))
                times = self._times("step", (peer, what), (ours, what))
                yield _row(f"step on two ranks, --sync-bn {scope}, seconds", *times)
                counts = ours.ask("counts")
                sent = f"{counts['collectives']}, {counts['bytes_sent'] / 1e6:.1f}"
                yield f"| the same, collectives and MB sent | | {sent} | |"

    def distill(self) -> Iterator[str]:
        taught = LOOP._replace(teacher=self._arguments.teacher)
        with self._ranks("bimobilenet") as peer, self._ranks() as ours:
            times = self._times("iterations", (peer, taught), (ours, taught))
            name = "distilling iteration"
            yield _row(f"{name}, seconds", *(t / LOOP.iterations for t in times))
            yield _row(f"{name}, peak MiB", peer.ask("mebibytes"), ours.ask("mebibytes"))

    def logs(self) -> Iterator[str]:
        taught = STEP._replace(teacher=self._arguments.teacher)
        with self._ranks() as one, self._ranks() as other:
            plain, logged = self._times("step", (one, taught), (other, taught._replace(logs=True)))
            yield f"| a distilling step, and with all logs | | {plain:.3g} s, {logged:.3g} s | |"

    def length(self) -> Iterator[str]:
        with self._ranks() as ours:
            for frames in (5, 15, 30, 50):
                (time,) = self._times("step", (ours, Work(size=128, frames=frames)))
                memory = ours.ask("mebibytes")
                yield f"| step, {frames} × 128² | | {time:.3g} s, {memory:.0f} MiB | |"

    def _ranks(self, peer: str | None = None, **layout: int) -> Ranks:
        checkouts = (self._peers[peer], self._arguments.rvm) if peer else ()
        return Ranks(self._prefix, checkouts, **layout)

    def _times(self, task: str, *sides: tuple[Ranks, Work | None]) -> list[float]:
        """Return each side's median time. One with no work is already prepared."""
        for ranks, what in sides:
            if what is not None:
                ranks.ask("prepare", task, what)
        rounds = [[r.ask("seconds") for r, _ in sides] for _ in range(self._arguments.rounds)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _row(name: str, theirs: float, ours: float) -> str:
    return f"| {name} | {theirs:.5g} | {ours:.5g} | {theirs / ours:.2f}× |"


def main() -> None:
    parts = ["loader", "step", "compile", "iteration", "ranks", "distill", "logs", "length"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, required=True, help="Data in the standard layout.")
    parser.add_argument("--bimatting", type=Path, required=True, help="A checkout of BiMatting.")
    parser.add_argument("--rvm", type=Path, required=True, help="One of RobustVideoMatting.")
    parser.add_argument("--teacher", type=Path, required=True, help="A mobilenetv3's weights.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    print("| work | published | mattekd | ratio |\n|---|---|---|---|")
    for part in arguments.only:
        for row in getattr(Benchmark(arguments), part)():
            print(row, flush=True)


if __name__ == "__main__":
    main()
