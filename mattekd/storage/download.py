"""Downloading published weights into torch's cache."""

import hashlib
import http.client
import logging
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import torch

from mattekd.errors import MattekdError, first_line
from mattekd.storage import atomic

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Download:
    """A published file."""

    url: str
    sha256_prefix: str
    licence: str = ""

    @property
    def path(self) -> Path:
        """Where the file is kept: under $TORCH_HOME, as torchvision would keep it."""
        return Path(torch.hub.get_dir(), "checkpoints", self.url.rpartition("/")[2])

    def fetch(self) -> Path:
        """Return the cached file, downloading it first if it is not there."""
        if self.path.exists():
            return self.path
        mirror = os.environ.get("MATTEKD_DOWNLOAD_MIRROR")
        url = f"{mirror.rstrip('/')}/{self.path.name}" if mirror else self.url
        log.info("Downloading %s%s", url, f" (licence: {self.licence})" if self.licence else "")
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read()
            if not hashlib.sha256(content).hexdigest().startswith(self.sha256_prefix):
                raise ValueError("the file does not match its checksum")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MattekdError(f"Cannot download {url}: {first_line(error)}.") from error
        atomic.write_file(self.path, content)
        return self.path
