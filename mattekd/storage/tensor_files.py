"""Opening what `torch.save` or safetensors wrote, without running any code from it."""

import pickle
import re
import zipfile
from pathlib import Path

import safetensors.torch
import torch

from mattekd.errors import MattekdError, first_line, is_out_of_memory

# Plain values that a pickle rebuilds with a call. They are not rebuilt here.
_VALUES = re.compile(
    r"deepspeed\.[\w.]+(Enum|Profile)|pathlib\.[\w.]*Path"
    r"|numpy\.(dtype|_?core\.multiarray\.(scalar|_reconstruct))"
)


def read_tensor_file(path: Path, *, skip_objects: bool = False) -> object:
    """Return a file's content. Python objects in it are refused, or with `skip_objects` left empty.

    A pickle that calls a function is refused either way.
    """
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    try:
        # A safetensors file starts with the length of a JSON header, whatever it is named.
        if start[8:] == b"{":
            return safetensors.torch.load(path.read_bytes())
        objects = []
        if start.startswith(b"PK"):
            _check_archive(path)
            if skip_objects:
                objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        elif not start.startswith(b"\x80"):  # Before torch 1.6, the file was a bare pickle.
            raise ValueError
        stand_ins = torch.serialization.safe_globals([(_stand_in(n, path), n) for n in objects])
        with stand_ins, path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except MattekdError:
        raise
    except pickle.UnpicklingError as error:
        raise MattekdError(
            f"{path} is not a plain weights file: it is damaged, or it holds Python objects, "
            "which could run code and are not loaded. Save the state dict alone."
        ) from error
    except Exception as error:  # The unpickler raises nearly anything on a damaged file.
        if is_out_of_memory(error):
            raise MattekdError(f"{path} does not fit in memory.") from error
        raise MattekdError(f"{path} is damaged, or is not a weights file.") from error


def _stand_in(name: str, path: Path) -> type:
    """Return a class that takes the place of one in a pickle, and keeps nothing."""

    class StandIn:
        # A pickle makes an ordinary object with `__new__` alone, so only a call gets here.
        def __init__(self, *_: object) -> None:
            if not _VALUES.fullmatch(name):
                raise MattekdError(
                    f"{path} would call {name!r:.80} as it loads. That could run any code, so the "
                    "file is refused."
                )

        def __setstate__(self, _: object) -> None:
            pass

    return StandIn


def _check_archive(path: Path) -> None:
    """Check the checksums that torch.save writes, unless told not to, and torch.load ignores."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
            raise ValueError
        if any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist()):
            raise MattekdError(
                f"{path} is a TorchScript file, which holds code and is not loaded. Give the "
                "network's state dict. To use it as a teacher, load it in a --plugin."
            )
