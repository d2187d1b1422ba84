"""Time and memory of listing a tree with the real sets' file counts, and a multiple of them."""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import psutil

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Loader
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.dataset.sources import synthetic
from mattekd.training.passes import open_sets

# Clips, and frames in each. For stills, their number.
CLIPS = {
    "VideoMatte240K_JPEG_SD/train/fgr": (475, 500),
    "VideoMatte240K_JPEG_SD/train/pha": (475, 500),
    "BackgroundVideos/train": (3118, 100),
}
STILLS = {
    "Backgrounds/train": 8000,
    "SuperviselyPersonDataset/img": 5711,
    "SuperviselyPersonDataset/seg": 5711,
}
COCO_IMAGES, VIS_VIDEOS, VIS_FRAMES = 118_287, 2985, 30


def grow(root: Path, factor: int) -> int:
    """Fill a generated set up with links to its own files, and return their number."""
    synthetic.generate(root, size=64, clips=1, frames=1)
    counts = {
        f"{name}/x{n}": frames
        for name, (clips, frames) in CLIPS.items()
        for n in range(factor * clips)
    }
    counts |= {name: factor * count for name, count in STILLS.items()}
    examples = {name: next(p for p in (root / name).rglob("*.*")) for name in (*CLIPS, *STILLS)}
    for name, count in counts.items():
        (folder := root / name).mkdir(exist_ok=True)
        example = examples.get(name) or examples[name.rpartition("/")[0]]
        content = example.read_bytes()
        for number in range(count):
            path = f"{folder}/x{number:06d}{example.suffix}"
            if number % 50_000 == 0:  # A file system allows only so many links to one file.
                Path(original := path).write_bytes(content)
            else:
                os.link(original, path)

    coco = json.loads((path := root / "coco/annotations/panoptic_train2017.json").read_text())
    (entry,) = coco["annotations"]
    coco["annotations"] = [entry | {"file_name": f"{n}.png"} for n in range(factor * COCO_IMAGES)]
    path.write_text(json.dumps(coco))
    vis = json.loads((path := root / "YouTubeVIS/train/instances.json").read_text())
    (video,), (track,), numbers = vis["videos"], vis["annotations"], range(factor * VIS_VIDEOS)
    vis["videos"] = [{"id": n, "file_names": video["file_names"] * VIS_FRAMES} for n in numbers]
    masks = track["segmentations"] * VIS_FRAMES
    vis["annotations"] = [track | {"video_id": n, "segmentations": masks} for n in numbers]
    path.write_text(json.dumps(vis))
    return sum(counts.values())


def measure(root: Path, results: "multiprocessing.Queue[str]") -> None:
    process = psutil.Process()
    before, start = process.memory_full_info().uss, time.process_time()
    sets = open_sets(Settings(prefix=str(root), resolution_lr=64, seq_length_lr=15))
    seconds, grown = time.process_time() - start, process.memory_full_info().uss - before
    loader, length = Loader(sets, 4), len(sets["lr"])
    requests = (Request("lr", 0, (Draw(0, n * length // 200),), Crop(32, 32)) for n in range(200))
    for _ in loader.load(requests):
        pass
    own = max(worker.memory_full_info().uss for worker in process.children())
    loader.close()
    results.put(f"{seconds:.1f} | {grown / 2**20:.0f} | {own / 2**20:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factors", type=int, nargs="+", default=[1, 10])
    context = multiprocessing.get_context("spawn")
    print("| files | seconds | MiB | each worker's own MiB |\n|---|---|---|---|")
    for factor in parser.parse_args().factors:
        with tempfile.TemporaryDirectory() as folder:
            files, results = grow(Path(folder), factor), context.Queue()
            process = context.Process(target=measure, args=(Path(folder), results))
            process.start()
            process.join()
            print(f"| {files} | {results.get(timeout=1)} |", flush=True)


if __name__ == "__main__":
    main()
