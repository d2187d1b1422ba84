from pathlib import Path

from mattekd.model import MattingNetwork
from tests.parity.seeded import seeded_weights

FOLDER = Path(__file__).parent
VARIANTS = ["mobilenetv3", "resnet50", "bimobilenet"]


def published_shapes(variant):
    rows = (line.split("\t") for line in (FOLDER / f"{variant}.keys.tsv").read_text().splitlines())
    return {key: tuple(int(side) for side in shape.split(",") if side) for key, shape in rows}


def seeded_network(variant, seed=0, refiner="deep_guided_filter"):
    network = MattingNetwork(variant, refiner).double()
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    network.load_state_dict(seeded_weights(shapes, seed))
    return network.eval()
