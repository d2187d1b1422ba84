"""The published code's side: its networks, losses and data sets, imported from a checkout."""

import itertools
import os
import random
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from plain_hooks import PlainHooks
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms.functional import center_crop
from work import SAMPLES, Action, Crop, Side, Work, crop_of, random_clip


class Peer(Side):
    def __init__(self, prefix: Path, checkout: Path, rvm: Path | None = None) -> None:
        """`rvm` is the checkout that a teacher's code comes from."""
        sys.path.insert(0, str(checkout))
        # It has no __init__.py, so our package of that name would be found first.
        sys.modules["dataset"] = ModuleType("dataset")
        sys.modules["dataset"].__path__ = [str(checkout / "dataset")]
        self._prefix, self._rvm, self._loss = prefix, rvm, import_module("train_loss")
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
        iterate = self.trainer(work, work.workers)
        numbers = range(work.iterations)
        return lambda: [iterate(n, lambda n=n: crop_of(n, work.size)) for n in numbers]

    def trainer(self, work: Work, workers: int) -> Callable[[int, Callable[[], Crop]], None]:
        """Return what runs the iteration of a number, given what draws each pass's crop."""
        self._build(work)
        stills = self._batches(self._still_set(work), work.clips * work.frames, workers)
        mattes, videos = (
            self._batches(s(work), work.clips, workers)
            for s in (self._matting_set, self._video_set)
        )

        def iterate(number: int, crop: Callable[[], Crop]) -> None:
            self._matting_step(*self._cropped(next(mattes), crop()))
            batch = [x[:, None] for x in next(stills)] if number % 2 else next(videos)
            image, mask = self._cropped(batch, crop())
            with torch.autocast("cuda", enabled=self._on_gpu):
                logits = self._forward(image, segmentation_pass=True)[0]
                self._learn(self._loss.segmentation_loss(logits, mask))

        return iterate

    def _build(self, work: Work) -> None:
        network = self.network = import_module("model").MattingNetwork(work.variant)
        parameters = dict(network.to(self._device).named_parameters())
        backbone = [parameters.pop(k) for k in list(parameters) if k.startswith("backbone.")]
        groups = [{"params": backbone, "lr": 1e-4 * work.rate}, {"params": parameters.values()}]
        self._hooks = work.teacher and PlainHooks(network, self._rvm, work.teacher).to(self._device)
        if self._hooks:
            groups.append({"params": self._hooks.adapters.parameters()})
        self.adam = torch.optim.Adam(groups, 2e-4 * work.rate)
        self._has_coarse = work.variant == "bimobilenet"
        if self._has_coarse:
            _allow_several_clips(network.decoder)
        self._scaler = torch.amp.GradScaler(enabled=self._on_gpu)
        if dist.is_initialized():
            if self._on_gpu:  # torch's does not run on a CPU.
                network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
            network = nn.parallel.DistributedDataParallel(
                network, broadcast_buffers=False, find_unused_parameters=True
            )
        self._network = network

    def _matting_step(self, fgr: Tensor, pha: Tensor, bgr: Tensor) -> None:
        with torch.autocast("cuda", enabled=self._on_gpu):
            outputs = self._forward(bgr.lerp(fgr, pha))
            loss = self._loss.matting_loss(*outputs[:2], fgr, pha)["total"]
            if self._has_coarse:
                coarse = (x[0].unflatten(0, pha.shape[:2]) for x in outputs[2:4])
                small = (_resized(x, outputs[2].shape[-2:]) for x in (fgr, pha))
                loss = loss + self._loss.matting_loss(*coarse, *small, 1)["total"] / 4
        self._learn(loss)

    def _forward(self, src: Tensor, segmentation_pass: bool = False) -> list[Tensor]:
        if self._hooks:
            self._hooks.teach(src, segmentation_pass)
        return self._network(src, segmentation_pass=segmentation_pass)

    def _learn(self, loss: Tensor) -> None:
        if self._hooks:
            loss = loss + self._hooks.loss()
        self._scaler.scale(loss).backward()
        self._scaler.step(self.adam)
        self._scaler.update()
        self.adam.zero_grad()

    def _matting_set(self, work: Work) -> Any:
        module = import_module("dataset.videomatte")
        folders = ("VideoMatte240K_JPEG_SD", "Backgrounds", "BackgroundVideos")
        return module.VideoMatteDataset(
            *(self._prefix / folder / "train" for folder in folders),
            *(work.size, work.frames, import_module("dataset.augmentation").TrainFrameSampler()),
            module.VideoMatteTrainAugmentation((work.size,) * 2),
        )

    def _still_set(self, work: Work) -> Any:
        coco, spd = import_module("dataset.coco"), import_module("dataset.spd")
        transform = coco.CocoPanopticTrainAugmentation((work.size,) * 2)
        things, people = self._prefix / "coco", self._prefix / "SuperviselyPersonDataset"
        masks = things / "annotations/panoptic_train2017"
        return coco.CocoPanopticDataset(
            things / "train2017", masks, masks.with_suffix(".json"), transform
        ) + spd.SuperviselyPersonDataset(people / "img", people / "seg", transform)

    def _video_set(self, work: Work) -> Any:
        module, folder = import_module("dataset.youtubevis"), self._prefix / "YouTubeVIS/train"
        return module.YouTubeVISDataset(
            *(folder / "JPEGImages", folder / "instances.json", work.size, work.frames),
            import_module("dataset.augmentation").TrainFrameSampler(speed=[1]),
            module.YouTubeVISAugmentation((work.size,) * 2),
        )

    def _samples(self, samples: Any, work: Work) -> Action:
        batches = self._batches(samples, 1, 0)
        crops = [crop_of(number, work.size) for number in range(SAMPLES)]
        return lambda: [self._cropped(next(batches), crop).clear() for crop in crops]

    def _batches(self, samples: Any, size: int, workers: int) -> Iterator[list[Tensor]]:
        options = {"drop_last": True, "persistent_workers": workers > 0, "pin_memory": self._on_gpu}
        loader = DataLoader(samples, size, shuffle=True, num_workers=workers, **options)
        return itertools.chain.from_iterable(itertools.repeat(loader))

    def _cropped(self, clips: list[Tensor], crop: Crop) -> list[Tensor]:
        return [center_crop(_resized(x.to(self._device), (max(crop),) * 2), crop) for x in clips]


def _allow_several_clips(decoder: Any) -> None:
    """BiMatting takes one clip on each GPU. With these hooks, a batch stands for several GPUs."""

    def masks_by_frame(_: nn.Module, given: Any) -> Any:
        clips, state, masks = given
        return clips, state, masks[:, 0].unflatten(0, clips.shape[:2]).transpose(0, 1)

    def coarse_as_one_clip(_: nn.Module, __: Any, given: Any) -> Any:
        return given[0], given[1].flatten(0, 1)[None], *given[2:]

    for stage in (decoder.decode3, decoder.decode2, decoder.decode1):
        stage.gru.register_forward_pre_hook(masks_by_frame)
    decoder.register_forward_hook(coarse_as_one_clip)


def _resized(clips: Tensor, size: Any) -> Tensor:
    return F.interpolate(clips.flatten(0, 1), size, mode="bilinear").unflatten(0, clips.shape[:2])
