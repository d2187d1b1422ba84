"""The published code's side: its networks, losses and data sets, imported from a checkout."""

import itertools
import os
import random
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms.functional import center_crop
from work import ITERATIONS, SAMPLES, Action, Side, Work, crop_of, random_clip


class Peer(Side):
    def __init__(self, prefix: Path, checkout: Path) -> None:
        sys.path.insert(0, str(checkout))
        self._prefix, self._loss = prefix, import_module("train_loss")
        self._on_gpu = torch.cuda.is_available()
        rank = int(os.environ.get("LOCAL_RANK", 0))
        self._device = torch.device("cuda", rank) if self._on_gpu else torch.device("cpu")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("nccl" if self._on_gpu else "gloo")
        random.seed(0)

    def step(self, work: Work) -> Action:
        self._build(work)
        clip = random_clip(work, self._device)
        return lambda: self._matting_step(clip["fgr"], clip["pha"], clip["bgr"])

    def matting_samples(self, work: Work) -> Action:
        return self._samples(self._matting_set(work), work)

    def segmentation_samples(self, work: Work) -> Action:
        return self._samples(self._video_set(work), work)

    def iterations(self, work: Work) -> Action:
        self._build(work)
        spd = import_module("dataset.spd").SuperviselyPersonDataset
        transform = import_module("dataset.coco").CocoPanopticTrainAugmentation((work.size,) * 2)
        folder = self._prefix / "SuperviselyPersonDataset"
        stills = self._batches(spd(folder / "img", folder / "seg", transform), work.frames, 1)
        mattes, videos = (
            self._batches(s(work), 1, 1) for s in (self._matting_set, self._video_set)
        )

        def run() -> None:
            for number in range(ITERATIONS):
                self._matting_step(*self._cropped(next(mattes), number, work))
                batch = [x[:, None] for x in next(stills)] if number % 2 else next(videos)
                image, mask = self._cropped(batch, number, work)
                with torch.autocast("cuda", enabled=self._on_gpu):
                    logits = self._network(image, segmentation_pass=True)[0]
                    self._learn(self._loss.segmentation_loss(logits, mask))

        return run

    def _build(self, work: Work) -> None:
        network = import_module("model").MattingNetwork(work.variant).to(self._device)
        self._adam = torch.optim.Adam(network.parameters(), 1e-4)
        self._scaler = torch.amp.GradScaler(enabled=self._on_gpu)
        if dist.is_initialized():
            if self._on_gpu:  # torch's does not run on a CPU.
                network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
            network = nn.parallel.DistributedDataParallel(
                network, broadcast_buffers=False, find_unused_parameters=True
            )
        self._network, self._has_coarse = network, work.variant == "bimobilenet"

    def _matting_step(self, fgr: Tensor, pha: Tensor, bgr: Tensor) -> None:
        with torch.autocast("cuda", enabled=self._on_gpu):
            outputs = self._network(bgr.lerp(fgr, pha))
            loss = self._loss.matting_loss(*outputs[:2], fgr, pha)["total"]
            if self._has_coarse:
                small = (_resized(x, outputs[2].shape[-2:]) for x in (fgr, pha))
                loss = loss + self._loss.matting_loss(*outputs[2:4], *small, 1)["total"] / 4
        self._learn(loss)

    def _learn(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()
        self._scaler.step(self._adam)
        self._scaler.update()
        self._adam.zero_grad()

    def _matting_set(self, work: Work) -> Any:
        module = import_module("dataset.videomatte")
        folders = ("VideoMatte240K_JPEG_SD", "Backgrounds", "BackgroundVideos")
        return module.VideoMatteDataset(
            *(self._prefix / folder / "train" for folder in folders),
            *(work.size, work.frames, import_module("dataset.augmentation").TrainFrameSampler()),
            module.VideoMatteTrainAugmentation((work.size,) * 2),
        )

    def _video_set(self, work: Work) -> Any:
        module, folder = import_module("dataset.youtubevis"), self._prefix / "YouTubeVIS/train"
        return module.YouTubeVISDataset(
            *(folder / "JPEGImages", folder / "instances.json", work.size, work.frames),
            import_module("dataset.augmentation").TrainFrameSampler(speed=[1]),
            module.YouTubeVISAugmentation((work.size,) * 2),
        )

    def _samples(self, samples: Any, work: Work) -> Action:
        batches = self._batches(samples, 1, 0)
        return lambda: [self._cropped(next(batches), n, work).clear() for n in range(SAMPLES)]

    def _batches(self, samples: Any, size: int, workers: int) -> Iterator[list[Tensor]]:
        options = {"drop_last": True, "persistent_workers": workers > 0, "pin_memory": self._on_gpu}
        loader = DataLoader(samples, size, shuffle=True, num_workers=workers, **options)
        return itertools.chain.from_iterable(itertools.repeat(loader))

    def _cropped(self, clips: list[Tensor], number: int, work: Work) -> list[Tensor]:
        crop = crop_of(number, work.size)
        return [center_crop(_resized(x.to(self._device), (max(crop),) * 2), crop) for x in clips]


def _resized(clips: Tensor, size: Any) -> Tensor:
    return F.interpolate(clips.flatten(0, 1), size, mode="bilinear").unflatten(0, clips.shape[:2])
