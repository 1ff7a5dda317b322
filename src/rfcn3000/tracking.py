"""Link detections across frames with the trackers package, vote on each track's class, and count the tracks."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from rfcn3000.detections import Detections, is_later_frame
from rfcn3000.model.class_scorer import ClassScorer

_REFERENCE_FPS = 30  # The unit of lost_track_buffer, and the assumed rate of frames without timestamps.
_MIN_TIME_STEP = 1e-3  # Seconds. The tracker ignores a frame whose timestamp decreases.
_MAX_UNCHECKED_GAP = 0.5  # Seconds. After a longer one, only a box of a related class resumes a track.


@dataclass(frozen=True)
class TrackingConfig:
    """The validated arguments of ``Detector.track`` that ``Detector.stream`` lacks."""

    min_frames: int = 3
    lost_timeout: float = 2.0

    def __post_init__(self) -> None:
        if not isinstance(self.min_frames, Integral) or self.min_frames < 2:
            raise ValueError(f"min_frames must be an integer of at least 2, got {self.min_frames!r}.")
        if not 0.01 <= self.lost_timeout < math.inf:
            raise ValueError(f"lost_timeout must be finite and at least 0.01 seconds, got {self.lost_timeout}.")


class _Track:
    """The id of one object, and the confidence of each class summed over its frames."""

    def __init__(self, tracker_id: int) -> None:
        self.tracker_id = tracker_id
        self.frame_count = 0
        self.last_time = math.inf  # Of its last box.
        self.mismatch_count = 0  # The boxes of unrelated classes that were matched to it since then.
        self.own_votes: defaultdict[int, float] = defaultdict(float)  # Only the labels of the boxes.
        self.votes: defaultdict[int, float] = defaultdict(float)  # Each class also has its hyponyms' votes.

    def add_vote(self, hypernym_labels: Sequence[int], confidence: float, time: float) -> None:
        """Add a box's confidence to its label, which is the first of ``hypernym_labels``, and to its hypernyms."""
        self.frame_count, self.last_time, self.mismatch_count = self.frame_count + 1, time, 0
        self.own_votes[hypernym_labels[0]] += confidence
        for label in hypernym_labels:
            self.votes[label] += confidence

    def select_label(self, depths: Sequence[int]) -> int:
        """Select the most specific class that has more than half of the votes, or else the class that has the most."""
        min_votes = sum(self.own_votes.values()) / 2
        if majority_labels := [label for label, votes in self.votes.items() if votes > min_votes]:
            return max(majority_labels, key=lambda label: (depths[label], self.votes[label]))
        return max(self.votes, key=lambda label: (self.votes[label], depths[label]))

    def select_alternatives(self, excluded_labels: Sequence[int], count: int) -> list[int]:
        """Select the other labels that the boxes had, by descending votes and padded with -1."""
        labels = sorted(self.own_votes.keys() - excluded_labels, key=lambda label: -self.votes[label])
        return (labels + [-1] * count)[:count]


class ObjectTracker:
    """Assigns track ids and voted classes to consecutive frames. Association ignores classes, because they flicker.

    Args:
        scorer: Holds the classes that ``class_id`` indexes, and their hierarchy.
        config: The options.
    """

    def __init__(self, scorer: ClassScorer, config: TrackingConfig) -> None:
        self._supervision, self._trackers = _import_trackers()
        self._config = config
        self._names = np.array([*scorer.names, ""])  # The last entry is for the padding label, -1.
        self._superclass_ids, self._depths = np.array(scorer.superclasses, np.int64), scorer.depths.tolist()
        self._hypernym_labels = [[label for label in row if label >= 0] for row in scorer.hypernym_labels.tolist()]
        id_counter = itertools.count(1)  # It continues across videos, so that ids stay distinct.
        self._tracks: defaultdict[int, _Track] = defaultdict(lambda: _Track(next(id_counter)))
        self._tracker: Any = None
        self._previous: Detections | None = None
        self._clock = 0.0

    def track_frames(self, frames: Generator[Detections, None, None]) -> Generator[Detections, None, None]:
        """Apply ``update`` to each frame. Closing the result closes ``frames``."""
        with closing(frames):
            yield from map(self.update, frames)

    def update(self, detections: Detections) -> Detections:
        """Track the boxes of one frame. A frame that does not follow the previous one ends all tracks.

        Args:
            detections: A result of ``Detector.stream`` that has a frame index.

        Returns:
            The boxes that belong to a confirmed track, with its id, its class and its mean confidence in that class.
        """
        if not np.array_equal(self._names.take(detections.class_id, mode="clip"), detections.class_name):
            raise ValueError("The detector's classes changed during track(). Call track() again to use the new ones.")
        previous_clock, track_by_index = self._clock, {}
        for index, key in self._associate_boxes(detections):
            labels = self._hypernym_labels[detections.class_id[index]]
            if track := self._select_track(key, labels, previous_clock):
                track.add_vote(labels, float(detections.confidence[index]), self._clock)
                track_by_index[index] = track
        voted = self._apply_votes(detections[np.fromiter(track_by_index, int)], list(track_by_index.values()))
        return voted[np.argsort(-voted.confidence, stable=True)]

    def _associate_boxes(self, detections: Detections) -> list[tuple[int, int]]:
        """Return the index of each box that belongs to a confirmed track, and the tracker's key for that track."""
        if self._previous is not None and is_later_frame(self._previous, detections):
            interval = _get_time(detections) - _get_time(self._previous)
            # An interval above lost_timeout would end every track before its next box could be matched.
            self._clock += min(max(interval, _MIN_TIME_STEP), self._config.lost_timeout / 2)
        else:
            self._tracks.clear()
            self._tracker = self._trackers.CBIoUTracker(
                lost_track_buffer=self._config.lost_timeout * _REFERENCE_FPS,
                frame_rate=min(detections.fps or _REFERENCE_FPS, _REFERENCE_FPS),
                minimum_consecutive_frames=self._config.min_frames,
            )
        self._previous = detections
        # Without confidences, every box may start a track. The tracker reorders the boxes, so each carries its index.
        boxes = self._supervision.Detections(detections.xyxy, data={"index": np.arange(len(detections))})
        result = self._tracker.update(boxes, timestamp=self._clock)
        for key in self._tracks.keys() - {tracklet.tracker_id for tracklet in self._tracker.tracks}:
            del self._tracks[key]
        pairs = zip(result.data.get("index", ()), result.tracker_id.tolist(), strict=True)
        return sorted((int(index), key) for index, key in pairs if key >= 0)

    def _select_track(self, key: int, hypernym_labels: Sequence[int], previous_clock: float) -> _Track | None:
        """Keep an object that appears where one of another class was lost from taking its id."""
        track = self._tracks[key]
        if previous_clock - track.last_time > _MAX_UNCHECKED_GAP and track.votes.keys().isdisjoint(hypernym_labels):
            track.mismatch_count += 1
            if track.mismatch_count < self._config.min_frames:
                return None
            del self._tracks[key]
        return self._tracks[key]

    def _apply_votes(self, detections: Detections, tracks: Sequence[_Track]) -> Detections:
        alternative_count = detections.runner_up_id.shape[1]
        label_rows, score_rows = [], []
        for track in tracks:
            label = track.select_label(self._depths)
            label_rows.append([label, *track.select_alternatives(self._hypernym_labels[label], alternative_count)])
            score_rows.append([track.votes.get(label, 0) / track.frame_count for label in label_rows[-1]])
        labels = np.array(label_rows, np.int64).reshape(-1, 1 + alternative_count)
        scores = np.array(score_rows, np.float32).reshape(labels.shape)
        return replace(
            detections,
            tracker_id=np.array([track.tracker_id for track in tracks], np.int64),
            confidence=scores[:, 0],
            class_id=labels[:, 0],
            class_name=self._names[labels[:, 0]],
            superclass_id=self._superclass_ids[labels[:, 0]],
            runner_up_id=labels[:, 1:],
            runner_up_name=self._names[labels[:, 1:]],
            runner_up_confidence=scores[:, 1:],
        )


class ObjectCounter:
    """Counts distinct tracks, each under the class name that it had last.

    Args:
        results: Results of one call of ``Detector.track``, to count at once.
    """

    def __init__(self, results: Iterable[Detections] = ()) -> None:
        self._name_by_id: dict[int, str] = {}
        self._counts: Counter[str] = Counter()
        for detections in results:
            self.update(detections)

    @property
    def counts(self) -> dict[str, int]:
        """{class name: number of tracks}, by descending number."""
        return dict((+self._counts).most_common())

    def update(self, detections: Detections) -> None:
        """Count the tracks in one frame.

        Args:
            detections: A result of ``Detector.track``, or a selection of its boxes.
        """
        if detections.tracker_id is None:
            raise ValueError("The detections have no tracker_id. Count the results of track(), not of stream().")
        for tracker_id, name in zip(detections.tracker_id.tolist(), detections.class_name.tolist(), strict=True):
            if tracker_id in self._name_by_id:
                self._counts[self._name_by_id[tracker_id]] -= 1
            self._name_by_id[tracker_id] = name
            self._counts[name] += 1


def _get_time(detections: Detections) -> float:
    return (detections.frame or 0) / _REFERENCE_FPS if detections.time is None else detections.time


def _import_trackers() -> tuple[Any, Any]:
    try:
        import supervision
        import trackers
    except ModuleNotFoundError as error:
        raise ValueError(f'Tracking needs an extra: pip install "rfcn3000[track]" ({error}).') from None
    except ImportError as error:  # opencv-python, which trackers requires, links to libraries that servers often lack.
        hint = "If a system library is missing, on Debian or Ubuntu: apt-get install libgl1 libglib2.0-0"
        raise ValueError(f"Cannot import the trackers package: {error}. {hint}") from error
    return supervision, trackers
