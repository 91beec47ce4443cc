"""OpenCV: an algorithm that holds only settings, all of which can be read, is made again. Children with the
parent's state have its limit on threads.
"""

from __future__ import annotations

from typing import Any

import cv2

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._project.reimport.libraries import register_writer
from spawnsafe._state import providers

# Every setting of these classes has a getter and a setter. SIFT and the matchers have some without, and others, such as
# trackers, remember what they have seen.
_ONLY_SETTINGS = """
    AgastFeatureDetector AKAZE AlignMTB CLAHE DISOpticalFlow FarnebackOpticalFlow FastFeatureDetector GFTTDetector
    KAZE MergeMertens MSER ORB SparsePyrLKOpticalFlow StereoBM StereoSGBM Tonemap TonemapDrago TonemapMantiuk
    TonemapReinhard VariationalRefinement
""".split()  # noqa: SIM905


@reopening.rebuilds(*(getattr(cv2, name) for name in _ONLY_SETTINGS if hasattr(cv2, name)))
def _algorithm(algorithm: Any, converter: Converter) -> Call:
    names = [name[3:] for name in dir(algorithm) if name.startswith("get") and hasattr(algorithm, f"set{name[3:]}")]
    return Call(_make, type(algorithm).__name__, {name: getattr(algorithm, f"get{name}")() for name in names})


@reopening.rebuilds(cv2.KeyPoint)
def _key_point(point: Any, converter: Converter) -> Call:
    return Call(cv2.KeyPoint, *point.pt, point.size, point.angle, point.response, point.octave, point.class_id)


@reopening.rebuilds(cv2.DMatch)
def _match(match: Any, converter: Converter) -> Call:
    return Call(cv2.DMatch, match.queryIdx, match.trainIdx, match.imgIdx, match.distance)


def _make(name: str, settings: dict[str, Any]) -> Any:
    algorithm = (getattr(cv2, f"{name}_create", None) or getattr(cv2, f"create{name}"))()
    for setting, value in settings.items():
        getattr(algorithm, f"set{setting}")(value)
    return algorithm


def _capture() -> providers.Parts:
    """Take only a limit, or each child would import OpenCV."""
    is_limited = (threads := cv2.getNumThreads()) < cv2.getNumberOfCPUs()
    return providers.Parts({"setNumThreads": Call(_set_threads, threads)} if is_limited else {})


def _set_threads(count: int) -> None:
    cv2.setNumThreads(count)


providers.register_parts("cv2", _capture)


register_writer("cv2", "imwrite")
register_writer("cv2", "VideoWriter")
