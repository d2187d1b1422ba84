"""--stream-length: long clips that are learned from over several steps, with the states carried.

A recurrent network that has only ever begun from nothing drifts once it is past the length of a
training clip. See docs/footage.md.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from mattekd.dataset.sampling import seeded
from mattekd.model.parts import Call, Prediction
from mattekd.training.distributed.cluster import Cluster

States = dict[str, tuple[Tensor, ...]]
"""What each network remembers of one batch's clips, by its role."""
CARRIED = "carried/"
"""The start of their keys in a checkpoint's optimizer state."""


class Place(NamedTuple):
    """Where a step stands among the streams of a pass."""

    stream: int
    length: int
    part: int

    @property
    def is_last(self) -> bool:
        return self.part == self.length - 1


def place_of(seed: int, pass_name: str, step: int, longest: int) -> Place:
    """Streams of the longest length, of half that, and so on down to 1 take equally many steps."""
    block, within = divmod(step, len(_block(seed, pass_name, 0, longest)))
    places = _block(seed, pass_name, block, longest)
    return places[within]._replace(stream=block * (places[-1].stream + 1) + places[within].stream)


@lru_cache(maxsize=8)
def _block(seed: int, pass_name: str, number: int, longest: int) -> list[Place]:
    halvings = (longest >> n for n in range(longest.bit_length()))
    lengths = [length for length in halvings for _ in range(longest // length)]
    order = seeded(seed, pass_name, "streams", number).permutation(lengths).tolist()
    return [Place(n, length, part) for n, length in enumerate(order) for part in range(length)]


class CarriedStates:
    """This rank's states, for each batch of each pass's accumulation."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._states = cluster, dict[tuple[str, int], States]()

    def load(self, saved: Mapping[str, Tensor]) -> None:
        cluster = self._cluster
        for key in sorted(saved):
            if key.startswith(f"{CARRIED}{cluster.rank}/"):
                _, _, pass_name, turn, role, _ = key.split("/")
                states = self.of(pass_name, int(turn))
                states[role] = (*states.get(role, ()), saved[key].to(cluster.device))

    def of(self, pass_name: str, turn: int) -> States:
        """Return the states for a step to read, and to replace."""
        return self._states.setdefault((pass_name, turn), {})

    def forget(self, pass_name: str) -> None:
        self._states = {key: each for key, each in self._states.items() if key[0] != pass_name}

    def gather(self) -> dict[str, Tensor]:
        """Return all ranks' states, for a checkpoint. A collective."""
        own = {
            f"{CARRIED}{self._cluster.rank}/{pass_name}/{turn}/{role}/{number:02}": (
                state.cpu().contiguous()
            )
            for (pass_name, turn), states in self._states.items()
            for role, rec in states.items()
            for number, state in enumerate(rec)
        }
        return {key: state for each in self._cluster.gather(own) for key, state in each.items()}


def carrying_on(call: Call, states: States | None, role: str) -> Call:
    return call._replace(rec=(states or {}).get(role, ()))


def remember(prediction: Prediction, states: States | None, role: str) -> None:
    """Cut the states off from their graph, and lay them out as a checkpoint gives them back."""
    if states is not None:
        states[role] = tuple(state.detach().contiguous() for state in prediction.rec)
