"""Opening the models that are compared, each as it would be deployed on one thread."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mattekd.errors import MattekdError
from mattekd.export.agreement import check_agreement
from mattekd.export.onnx import tracing_users_code
from mattekd.export.timing import onnx_predictor
from mattekd.inference.in_torch import TorchPredictor
from mattekd.inference.loading import load_predictor
from mattekd.inference.predictors import Predictor
from mattekd.media.images import Size
from mattekd.paths import user_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    predictor: Predictor
    """It is never run itself: each use takes a copy, which has states of its own."""
    ratio: float | None
    """As the user set it."""

    def ratio_at(self, size: Size) -> float:
        return self.ratio or self.predictor.default_ratio(size)


def open_models(specs: Sequence[str | Path]) -> list[Model]:
    """Each is a path, which may end in @ and a ratio."""
    parsed = [_parse(str(spec)) for spec in specs]
    if twice := [path for (path, _), count in Counter(parsed).items() if count > 1]:
        raise MattekdError(f"{twice[0]} is named twice.")
    predictors = {path: _open(path) for path in dict.fromkeys(path for path, _ in parsed)}
    names_differ = len({path.name for path in predictors}) == len(predictors)
    models: list[Model] = []
    for path, ratio in parsed:
        if predictors[path].fixed_size and (ratio or not models):
            raise MattekdError(
                f"{path} has its size and its ratio built in, so it cannot "
                f"{'take @ and a ratio' if ratio else 'come first, to run on smaller frames'}. "
                "Give its weights, or an export made without --size."
            )
        name = f"{path.name if names_differ and path.name else path}{f'@{ratio}' if ratio else ''}"
        models.append(Model(name, path, predictors[path], ratio))
    return models


def required_size(models: Sequence[Model], asked: Size | None) -> Size | None:
    """Return the size that was asked for, or else the one that an export has built in."""
    for model in models:
        fixed = model.predictor.fixed_size
        if fixed and asked and fixed != asked:
            raise MattekdError(
                f"{model.path} takes only frames of {fixed[0]}×{fixed[1]}, but the others are "
                f"scored at {asked[0]}×{asked[1]}."
            )
        asked = asked or fixed
    return asked


def _parse(spec: str) -> tuple[Path, float | None]:
    if user_path(spec).exists():
        return user_path(spec), None
    file, _, written = spec.rpartition("@")
    if not file or not user_path(file).exists():
        raise MattekdError(f"{spec} does not exist.")
    try:
        if 0 < (ratio := float(written)) <= 1:
            return user_path(file), ratio
    except ValueError:
        pass
    raise MattekdError(f"{spec}: after the @ comes a ratio above 0 and at most 1, such as 0.5.")


def _open(path: Path) -> Predictor:
    predictor = load_predictor(path, "cpu", threads=1)
    if not isinstance(predictor, TorchPredictor):
        return predictor
    network = predictor.network
    try:
        with tracing_users_code(network):
            check_agreement(network, exported := onnx_predictor(network))
    except MattekdError:
        log.warning("%s has no true export for all sizes, so it runs in PyTorch.", path)
        return predictor
    return exported
