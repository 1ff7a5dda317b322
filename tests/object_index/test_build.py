"""Incremental updates, interruptions, and the files that an index refuses."""

import copy
import errno
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from itertools import count

import h5py
import numpy as np
import pytest
from PIL import Image

from rfcn3000 import Detector, IndexUpdate, ObjectIndex
from rfcn3000.object_index import journal
from rfcn3000.object_index.extraction import ObjectExtractor
from rfcn3000.object_index.storage import read_index_file

OPTIONS = {"image_size": 32, "min_objectness": 0.01, "batch_size": 1}
OBJECT_CACHE = {}
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def build(float32_detector, library, index_path):
    def build_index(source=library, path=index_path, detector=float32_detector, **options):
        return detector.build_index(source, path, **OPTIONS | options)

    return build_index


@pytest.fixture(autouse=True)
def processed(monkeypatch):
    """The (file name, frame) of each image that is sent to the network, whose results are cached to save time."""
    keys, extract_objects = [], ObjectExtractor.extract_objects

    def record_images(self, images):
        [image] = images
        keys.append((os.path.basename(image.source), image.frame))
        if (key := (self.settings[:3], image.image.tobytes())) not in OBJECT_CACHE:
            OBJECT_CACHE[key] = extract_objects(self, images)
        return OBJECT_CACHE[key]

    monkeypatch.setattr(ObjectExtractor, "extract_objects", record_images)
    return keys


def read_content(path):
    """Return an index's (path, frame, object bytes) for each image, in an order that does not depend on its history."""
    _, files, images, objects = read_index_file(path)
    columns = [values for name, values in objects.items() if name != "image_index"]
    return sorted(
        (files["path"][file_index], frame, [values[objects["image_index"] == index].tobytes() for values in columns])
        for index, (file_index, frame) in enumerate(zip(images["file_index"], images["frame"], strict=True))
    )


def read_names(path):
    return sorted(map(os.path.basename, read_index_file(path).get_file_records()))


def run_in_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def test_update_processes_only_new_and_changed_files_and_equals_new_index(build, library, index_path, processed):
    assert build() == IndexUpdate(4, 0, 0, 0)
    assert [frame for name, frame in processed if name == "clip.mp4"] == [0, 30, 60]
    inode = index_path.stat().st_ino
    processed.clear()
    assert build() == IndexUpdate(0, 4, 0, 0)
    assert (index_path.stat().st_ino, processed) == (inode, [])

    index_path.chmod(0o600)
    (library / "cat.png").rename(library / os.fsdecode(b"new \xff\n.png"))
    shutil.copy(library / "album/coffee.png", library / "astronaut.png")
    shutil.rmtree(library / "album")
    assert build() == IndexUpdate(2, 1, 0, 2)
    assert len(processed) == 2
    build(path=(expected_path := index_path.with_name("expected.h5")))
    assert read_content(index_path) == read_content(expected_path)
    assert index_path.stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(index_path.parent)) == ["expected.h5", "library", "library.h5"]


def test_other_spellings_of_source_add_no_duplicates(build, library, tmp_path, monkeypatch):
    build(library / "album")
    (tmp_path / "link").symlink_to(library)
    monkeypatch.chdir(library)
    assert build(["album", "../link/album/", "album/*.png", tmp_path / "link/album/coffee.png"]) == IndexUpdate(
        0, 1, 0, 0
    )


def test_open_index_keeps_its_content_during_update(build, library, index_path, float32_detector):
    build(library / "album")
    index = ObjectIndex(index_path, float32_detector)
    expected = index.search("objects", confidence=0)
    build(library / "cat.png")
    assert expected
    assert index.search("objects", confidence=0) == expected


@pytest.mark.parametrize("source", ["mistyped", "empty", "library/*.xyz", ""])
def test_source_without_files_raises_and_keeps_index(build, library, index_path, tmp_path, monkeypatch, source):
    build(library / "album")
    expected = index_path.read_bytes()
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises((FileNotFoundError, ValueError), match=r"matches|no images|empty"):
        build(source, remove_missing=True)
    assert index_path.read_bytes() == expected


@pytest.mark.parametrize("kind", ["source", "link", "mount point"])
@pytest.mark.parametrize("leaves_directory", [True, False])
def test_files_of_unmounted_disk_are_kept(build, library, index_path, tmp_path, monkeypatch, kind, leaves_directory):
    disk = library / "disk" if kind == "mount point" else tmp_path.resolve() / "disk"
    (library / "album").rename(disk)
    for name in ("clip.mp4", "astronaut.png"):
        (library / name).unlink()
    if kind == "link":
        (library / "link").symlink_to(disk)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda path: kind == "mount point" and path == str(disk))
        build([library, disk] if kind == "source" else library)
    shutil.rmtree(disk)
    if leaves_directory:
        disk.mkdir()
    with pytest.warns(UserWarning, match="Keeping 1 missing.*remove_missing=True"):
        assert build().removed_count == 0
    assert read_names(index_path) == ["cat.png", "coffee.png"]
    assert build(remove_missing=True).removed_count == 1
    assert read_names(index_path) == ["cat.png"]


def test_unreadable_files_are_reported_and_retried(build, library, index_path, processed):
    (library / "clip.mp4").write_text("not a video")
    (library / "cat.png").write_text("not an image")
    (library / "broken.png").symlink_to("nothing")
    os.mkfifo(library / "pipe.png")
    with pytest.warns(UserWarning, match=r"cat\.png|clip\.mp4"):
        assert build() == IndexUpdate(2, 0, 2, 0)
    assert read_names(index_path) == ["astronaut.png", "coffee.png"]
    errors = []
    assert build(on_error=errors.append) == IndexUpdate(0, 2, 2, 0)
    assert (len(errors), len(processed)) == (2, 2)


def test_index_without_objects_or_images_is_searchable(build, library, index_path, float32_detector):
    (library / "cat.png").write_text("not an image")
    for source in (library / "cat.png", library / "album"):
        build(source, min_objectness=1, on_error=lambda _: None)
        index = ObjectIndex(index_path, float32_detector)
        assert (len(index), index.search("dog"), index.count_objects()) == (0, [], {})
        assert index.search(like=Image.new("RGB", (32, 32))) == []


def test_update_resumes_after_sigkill_before_each_file_operation(build, library, index_path, monkeypatch, processed):
    (library / "astronaut.png").unlink()
    build([library / "cat.png", library / "album"], frame_stride=60)
    initial_bytes, initial_content = index_path.read_bytes(), read_content(index_path)
    (library / "album/coffee.png").replace(library / "cat.png")
    build(path=(expected_path := index_path.with_name("expected.h5")), frame_stride=60, remove_missing=True)
    monkeypatch.setattr(journal, "_SHARD_INTERVAL", 0)

    def build_until_killed():
        operations = count()

        def kill_at_operation(event, _):
            if event in ("os.rename", "os.remove") and next(operations) == operation_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_at_operation)
        build(remove_missing=True)

    repeated_counts = set()
    for operation_index in count():  # noqa: B007
        index_path.write_bytes(initial_bytes)
        if (exit_code := run_in_fork(build_until_killed)) == 0:
            break
        assert exit_code == -signal.SIGKILL
        assert read_content(index_path) in (initial_content, read_content(expected_path))
        processed.clear()
        build(remove_missing=True)
        repeated_counts.add(len(processed))
        assert read_content(index_path) == read_content(expected_path)
        assert sorted(os.listdir(index_path.parent)) == ["expected.h5", "library", "library.h5"]
    assert repeated_counts == {0, 1, 2, 3}  # Each image and frame that reached a shard is not processed again.


def test_keyboard_interrupt_keeps_finished_work(build, library, index_path, float32_detector, processed):
    def interrupt(_):
        raise KeyboardInterrupt

    (library / "b.png").write_text("not an image")
    with pytest.raises(KeyboardInterrupt):
        build(on_error=interrupt)
    with pytest.raises(FileNotFoundError, match="resume"):
        ObjectIndex(index_path, float32_detector)
    (library / "b.png").unlink()
    assert build() == IndexUpdate(3, 1, 0, 0)
    assert len(processed) == len(set(processed)) == 6


@pytest.mark.parametrize("fraction", [0.1, 1.1])
def test_full_disk_keeps_index(build, library, index_path, fraction):
    build(library / "album")
    expected = index_path.read_bytes()

    def build_on_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(fraction * len(expected)),) * 2)
        with pytest.raises(OSError, match="Not enough disk space") as error:
            build(library / "*.png")
        assert error.value.errno == errno.EFBIG

    assert run_in_fork(build_on_full_disk) == 0
    assert index_path.read_bytes() == expected


def test_second_writer_is_refused(build, index_path):
    with journal.Journal(index_path).lock(), pytest.raises(FileExistsError, match="Another process"):
        build()


def test_settings_are_inherited_and_change_only_with_overwrite(build, library, index_path, float32_detector):
    build(library / "album", frame_stride=7)
    float32_detector.build_index(library / "cat.png", index_path)
    assert read_index_file(index_path).settings[1:] == (32, 0.01, 7)
    with pytest.raises(ValueError, match=r"has image_size=32, not 64.*overwrite=True"):
        build(image_size=64)
    assert build(library / "album", image_size=64, overwrite=True) == IndexUpdate(1, 0, 0, 0)
    assert read_names(index_path) == ["coffee.png"]


def test_other_model_is_refused_with_the_fix(build, library, index_path, float32_detector, tmp_path):
    build(library / "album")
    other = copy.copy(float32_detector)
    other.save(tmp_path / "model")
    index = ObjectIndex(index_path, Detector(tmp_path / "model"))  # The same model, perhaps in another precision.
    assert len(index) == len(ObjectIndex(index_path)) > 0

    index = ObjectIndex(index_path, other)
    other.reset_classes(["dog", "cat"])
    for function in (lambda: build(detector=other), lambda: ObjectIndex(index_path, other), index.count_objects):
        with pytest.raises(ValueError, match=r"another model.*--model.*overwrite=True"):
            function()
    build(library / "album", detector=other, overwrite=True)
    with pytest.raises(ValueError, match="another model"):
        ObjectIndex(index_path, float32_detector)


def edit_file(path, name, values):
    with h5py.File(path, "r+") as file:
        if name in file.attrs:
            file.attrs[name] = values
        else:
            values = values(file.pop(name)[()])
            file[name] = values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.write_text("notes"), "not an object index"),
        (lambda path: os.truncate(path, path.stat().st_size - 100), "corrupt"),
        (lambda path: h5py.File(path, "w").close(), "not an object index"),
        (lambda path: edit_file(path, "version", 99), "Upgrade rfcn3000"),
        (lambda path: edit_file(path, "objects/scale", lambda values: values[1:]), "objects/scale"),
        (lambda path: edit_file(path, "objects/image_index", np.ones_like), "missing file or image"),
    ],
)
def test_invalid_file_is_refused_and_never_replaced(build, library, index_path, float32_detector, change, message):
    build(library / "album")
    change(index_path)
    expected = index_path.read_bytes()
    for function in (lambda: ObjectIndex(index_path, float32_detector), lambda: build(overwrite=True)):
        with pytest.raises(ValueError, match=message):
            function()
    assert index_path.read_bytes() == expected


@pytest.mark.parametrize(
    "options", [{"image_size": [64]}, {"image_size": 8}, {"min_objectness": 2}, {"frame_stride": 0}, {"batch_size": 0}]
)
def test_invalid_option_creates_nothing(build, index_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(**options)
    assert os.listdir(index_path.parent) == ["library"]
