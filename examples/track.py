"""Track and count the objects in a generated clip, and draw their ids: python examples/track.py"""

import tempfile
from importlib.resources import files
from pathlib import Path

from PIL import Image

from rfcn3000 import Detector, ObjectCounter, outputs

flower = Image.open(files("sklearn") / "datasets/images/flower.jpg").crop((140, 60, 480, 400)).resize((100, 100))


def generate_frames():
    """Move two flowers in opposite directions. track() also takes a video file, a camera index or a stream URL."""
    for index in range(24):
        frame = Image.new("RGB", (320, 224), (0, 50, 40))
        frame.paste(flower, (5 + 8 * index, 4))
        frame.paste(flower, (215 - 8 * index, 120))
        yield frame


detector, counter = Detector(), ObjectCounter()
detector.set_classes(["flower"])
output_path = Path(tempfile.mkdtemp(prefix="rfcn3000-")) / "tracks.mp4"
with outputs.VideoWriter(output_path, fps=10) as video:
    for detections in detector.track(generate_frames(), frame_stride=3):
        counter.update(detections)
        video.write(detections)
        print(f"Frame {detections.frame}\n{detections}\n")

print(f"Distinct objects: {counter.counts}\nSaved the annotated video to {output_path}")
