"""OpenCV: an algorithm that holds only settings is made again, and a video file is opened again at its frame."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import cv2
import numpy

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable

# Every setting of these classes has a getter and a setter. Others, such as trackers, remember what they have seen.
_ONLY_SETTINGS = """
    AgastFeatureDetector AKAZE AlignMTB CLAHE DISOpticalFlow FarnebackOpticalFlow FastFeatureDetector GFTTDetector
    KAZE MergeMertens MSER ORB SparsePyrLKOpticalFlow StereoBM StereoSGBM Tonemap TonemapDrago TonemapMantiuk
    TonemapReinhard VariationalRefinement
""".split()  # noqa: SIM905
_VIDEO_MAGIC = rb"RIFF|....(ftyp|moov|mdat)|\x1aE\xdf\xa3|FLV|OggS|\0\0\x01[\xba\xb3]|0&\xb2u"
_VIDEO_PROPERTIES = ("FRAME_COUNT", "FRAME_WIDTH", "FRAME_HEIGHT", "FPS", "FOURCC", "BITRATE")
_VIDEO_SETTINGS = ("CONVERT_RGB", "ORIENTATION_AUTO")


def _classes(*names: str) -> list[type]:
    return [getattr(cv2, name) for name in names if hasattr(cv2, name)]


@reopening.rebuilds(*_classes(*_ONLY_SETTINGS))
def _algorithm(algorithm: Any, converter: Converter) -> Call:
    return Call(_make, type(algorithm).__name__, {}, _settings(algorithm))


@reopening.rebuilds(cv2.KeyPoint)
def _key_point(point: Any, converter: Converter) -> Call:
    return Call(cv2.KeyPoint, *point.pt, point.size, point.angle, point.response, point.octave, point.class_id)


@reopening.rebuilds(cv2.DMatch)
def _match(match: Any, converter: Converter) -> Call:
    return Call(cv2.DMatch, match.queryIdx, match.trainIdx, match.imgIdx, match.distance)


@reopening.rebuilds(*_classes("SIFT"))
def _sift(sift: Any, converter: Converter) -> Call:
    picture = numpy.random.default_rng(0).integers(0, 256, (12, 12), numpy.uint8).repeat(4, 0).repeat(4, 1)
    points = [cv2.KeyPoint(24, 24, 3, 0, 0, 255 | 1 << 8)]  # in the enlarged picture, which is octave -1
    names = ("nfeatures", "nOctaveLayers", "contrastThreshold", "edgeThreshold", "sigma")
    known = dict(zip(names, (0, 3, 0.04, 10, 1.6), strict=True), descriptorType=sift.descriptorType())
    candidates = [known, {**known, "enable_precise_upscale": True}]
    return _that_behaves_alike(sift, candidates, lambda made: made.compute(picture, points)[1].tolist())


@reopening.rebuilds(*_classes("BFMatcher"))
def _matcher(matcher: Any, converter: Converter) -> Call:
    if len(matcher.getTrainDescriptors()):
        raise Unsendable("hidden-state")
    norms = (cv2.NORM_L1, cv2.NORM_L2, cv2.NORM_L2SQR, cv2.NORM_HAMMING, cv2.NORM_HAMMING2)
    candidates = [{"normType": norm, "crossCheck": both} for norm, both in itertools.product(norms, (False, True))]
    queries, known = numpy.array([[7, 12], [255, 255]], numpy.uint8), numpy.zeros((1, 2), numpy.uint8)
    return _that_behaves_alike(matcher, candidates, lambda made: [m.distance for m in made.match(queries, known)])


def _that_behaves_alike(algorithm: Any, candidates: list[dict[str, Any]], probe: Callable[[Any], object]) -> Call:
    """Find the constructor's arguments that have no getter, by trying each candidate on a small input."""
    name, settings, threads = type(algorithm).__name__, _settings(algorithm), cv2.getNumThreads()
    cv2.setNumThreads(0)  # OpenCV's threads would stay, and rule out a later fork
    try:
        expected = probe(algorithm)
        arguments = next(each for each in candidates if probe(_make(name, each, settings)) == expected)
    finally:
        cv2.setNumThreads(threads)
    return Call(_make, name, arguments, settings)


def _settings(algorithm: Any) -> dict[str, Any]:
    names = [name[3:] for name in dir(algorithm) if name.startswith("get") and hasattr(algorithm, f"set{name[3:]}")]
    return {name: getattr(algorithm, f"get{name}")() for name in names}


def _make(name: str, arguments: dict[str, Any], settings: dict[str, Any]) -> Any:
    algorithm = (getattr(cv2, f"{name}_create", None) or getattr(cv2, f"create{name}"))(**arguments)
    for setting, value in settings.items():
        getattr(algorithm, f"set{setting}")(value)
    return algorithm


@reopening.reopens(cv2.VideoCapture)
def _video(video: Any, converter: Converter) -> Call | None:
    if not video.isOpened():
        return Call(cv2.VideoCapture)
    if video.get(cv2.CAP_PROP_FRAME_COUNT) <= 0:  # a camera or a stream
        return None
    path = reopening.path_by_content(_fingerprint(video), _fingerprint_of_file, _VIDEO_MAGIC, converter)
    settings = _properties(video, (*_VIDEO_SETTINGS, "POS_FRAMES"))
    return Call(_open_video, reopening.same_file(path), settings)


def _properties(video: Any, names: tuple[str, ...]) -> dict[int, float]:
    return {number: video.get(number) for number in (getattr(cv2, f"CAP_PROP_{name}") for name in names)}


def _fingerprint(video: Any) -> object:
    return video.getBackendName(), *_properties(video, _VIDEO_PROPERTIES).values()


def _fingerprint_of_file(path: str) -> object:
    return _fingerprint(cv2.VideoCapture(path))


def _open_video(path: str, settings: dict[int, float]) -> Any:
    video = cv2.VideoCapture(path)
    for number, value in settings.items():
        if video.get(number) != value:
            video.set(number, value)
    return video
