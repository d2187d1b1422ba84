"""Time a step with mattekd's Distiller, as a ratio to one with torchdistill's hooks.

    pip install --no-deps --target /tmp/peer torchdistill
    PYTHONPATH=/tmp/peer python benchmarks/distiller.py

Both distil a ResNet-34 into a ResNet-18 with the same pairs, 1×1 adapters and squared error, on
one thread. They take turns, and the times are the processor's, so other work counts for little.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchdistill.core.forward_hook import ForwardHookManager
from torchvision.models import resnet18, resnet34

from mattekd.distill import Distiller

TAPS = ["layer1", "layer2", "layer3", "layer4"]
Step = Callable[[], Tensor]


def step_of(loss: Step, *modules: nn.Module) -> Step:
    optimizer = torch.optim.SGD(nn.ModuleList(modules).parameters(), lr=1e-3, momentum=0.9)

    def step() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value

    return step


def steps(images: Tensor) -> dict[str, Step]:
    student, teacher = resnet18(), resnet34().eval().requires_grad_(False)
    labels = torch.randint(1000, (len(images),))
    terms = {"l2": {"taps": TAPS, "adapter": True}}
    distiller = Distiller(student, teacher, terms, example=images)

    def ours() -> Tensor:
        with distiller.watching():
            teacher(images)
            logits = student(images)
        return F.cross_entropy(logits, labels) + distiller.loss()

    networks = copy.deepcopy([student, teacher])
    managers = [ForwardHookManager("cpu") for _ in networks]
    adapters = nn.ModuleList()
    for tap, weight in zip(TAPS, distiller.parameters(), strict=True):
        adapters.append(nn.Conv2d(weight.shape[1], weight.shape[0], 1, bias=False))
        adapters[-1].load_state_dict({"weight": weight})
        for manager, network in zip(managers, networks, strict=True):
            manager.add_hook(network, tap, requires_input=False)

    def theirs() -> Tensor:
        networks[1](images)
        logits = networks[0](images)
        first, second = (manager.pop_io_dict() for manager in managers)
        errors = [
            F.mse_loss(adapter(first[tap]["output"]), second[tap]["output"])
            for tap, adapter in zip(TAPS, adapters, strict=True)
        ]
        return F.cross_entropy(logits, labels) + torch.stack(errors).mean()

    return {
        "mattekd": step_of(ours, student, distiller),
        "torchdistill": step_of(theirs, networks[0], adapters),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rivals = steps(torch.rand(arguments.batch, 3, arguments.size, arguments.size))
    for _ in range(2):  # They warm up, and show that they do the same work.
        torch.testing.assert_close(*(step() for step in rivals.values()), rtol=1e-3, atol=0)

    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for number in range(arguments.rounds):
        for name in sorted(rivals, reverse=number % 2 == 1):
            start = time.process_time()
            rivals[name]()
            seconds[name].append(time.process_time() - start)
    for name, times in seconds.items():
        print(f"{name}: {1000 * statistics.median(times):.0f} ms")
    ratios = [ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)]
    low, median, high = statistics.quantiles(ratios)
    peer = f"torchdistill {version('torchdistill')}"
    print(f"mattekd / {peer}: {median:.3f}, with quartiles of {low:.3f} and {high:.3f}")


if __name__ == "__main__":
    main()
