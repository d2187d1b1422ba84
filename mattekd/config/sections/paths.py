from mattekd.config.sections import Section
from mattekd.config.values import UserPath


class PathSettings(Section):
    """Data sets that are not in their usual place under --prefix"""

    videomatte_dir: UserPath | None = None
    """Read foreground videos from here, instead of PREFIX/VideoMatte240K_JPEG_SD."""
    videomatte_hd_dir: UserPath | None = None
    """Read large foreground videos from here, instead of PREFIX/VideoMatte240K_JPEG_HD."""
    imagematte_dir: UserPath | None = None
    """Read foreground stills from here, instead of PREFIX/ImageMatte."""
    background_images_dir: UserPath | None = None
    """Read background pictures from here, instead of PREFIX/Backgrounds."""
    background_videos_dir: UserPath | None = None
    """Read background videos from here, instead of PREFIX/BackgroundVideos."""
    coco_images_dir: UserPath | None = None
    """Read COCO's pictures from here, instead of PREFIX/coco/train2017."""
    coco_panoptic_dir: UserPath | None = None
    """Read COCO's masks from here, instead of PREFIX/coco/annotations/panoptic_train2017."""
    coco_annotations: UserPath | None = None
    """Read COCO's panoptic or instance annotations from this file, instead of
    PREFIX/coco/annotations/panoptic_train2017.json."""
    supervisely_dir: UserPath | None = None
    """Read the Supervisely Person set from here, instead of PREFIX/SuperviselyPersonDataset."""
    segmentation_dir: UserPath | None = None
    """Read your own pictures and masks from here, instead of PREFIX/Segmentation."""
    youtubevis_frames_dir: UserPath | None = None
    """Read YouTube-VIS's frames from here, instead of PREFIX/YouTubeVIS/train/JPEGImages."""
    youtubevis_annotations: UserPath | None = None
    """Read YouTube-VIS's masks from here, instead of PREFIX/YouTubeVIS/train/instances.json."""
