"""DINOv2 (Oquab et al., 2023) as a teacher of the backbone."""

import json
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.errors import MattekdError, first_line, require
from mattekd.model.blocks.ops import at_least_fp32, normalize
from mattekd.model.parts import Tappable
from mattekd.paths import user_path

_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json")
_MODEL_TYPES = ("dinov2", "dinov2_with_registers")
_STRIDE = 16


class _TokenMaps(nn.Module):
    """Patch tokens after each quarter of the layers, on the grid of a student's stride 16."""

    def __init__(self, transformer: nn.Module, patch: int) -> None:
        super().__init__()
        self.transformer, self._patch = transformer, patch

    def forward(self, image: Tensor) -> list[Tensor]:
        rows, columns = (-(-side // _STRIDE) for side in image.shape[-2:])
        size = rows * self._patch, columns * self._patch
        pixels = F.interpolate(at_least_fp32(image), size, mode="bilinear", antialias=True)
        output = self.transformer(normalize(pixels).to(image.dtype), output_hidden_states=True)
        layers = output.hidden_states
        earlier = (layers[(len(layers) - 1) * quarter // 4] for quarter in (1, 2, 3))
        return [
            tokens[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))
            for tokens in (*earlier, output.last_hidden_state)
        ]


class Foundation(Tappable):
    """A network that has a backbone and nothing else."""

    def __init__(self, folder: Path) -> None:
        """Load a folder in Hugging Face's layout. Only safetensors are read, and no code."""
        super().__init__()
        transformers = require("transformers", "foundation")
        transformers.utils.logging.disable_progress_bar()
        transformers.utils.logging.set_verbosity_error()
        try:
            kind = json.loads((folder / "config.json").read_bytes())["model_type"]
            if kind not in _MODEL_TYPES:
                raise ValueError(f"it holds a '{kind}'")
            model, report = transformers.AutoModel.from_pretrained(
                folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
            if report["missing_keys"]:
                raise ValueError(f"its weights lack {min(report['missing_keys'])}")
        except Exception as error:  # transformers and safetensors raise many kinds.
            raise MattekdError(
                f"{folder} is not a DINOv2 with config.json and model.safetensors: "
                f"{first_line(error)}"
            ) from error
        self.backbone = _TokenMaps(model.float(), model.config.patch_size)

    def tap_names(self, layers: list[str]) -> list[str]:
        return list(self.aliases)


def fetch_foundation(source: str) -> Path:
    """Return the folder itself, or that of a model of the hub, downloading it if need be."""
    if (folder := user_path(source)).is_dir():
        return folder
    hub = require("huggingface_hub", "foundation")
    try:
        config = hub.try_to_load_from_cache(source, "config.json")
        if isinstance(config, str) and any(Path(config).parent.glob("model.safetensors")):
            return Path(config).parent
        return Path(hub.snapshot_download(source, allow_patterns=list(_FILES)))
    except Exception as error:  # A bad name, no such model, or no network.
        raise MattekdError(
            f"{source} is not a folder, and the model hub did not give it: {first_line(error)}"
        ) from error


def is_foundation(path: Path) -> bool:
    return (path / "config.json").is_file()
