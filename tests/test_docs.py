"""The code, commands and links in the README and the docs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from rfcn3000 import Detector, cli
from rfcn3000.model import presets
from rfcn3000.outputs import VideoWriter
from rfcn3000.training import config
from scripts import generate_api_reference

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
# These commands need external datasets, or are slow and have their own tests, so they are only parsed.
PARSE_ONLY_PATTERN = re.compile(r"VOCdevkit|ILSVRC|2017|mosaic\.tif|val\.json|mine\.json|torchrun|rfcn3000 export")


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def read_code_blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL))


def read_commands(page):
    """Return the shell lines that call the CLI."""
    lines = read_code_blocks(page, "sh").replace("\\\n", "").splitlines()
    return [line for line in lines if "rfcn3000" in shlex.split(line, comments=True)]


def get_anchors(path):
    text = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def example_files(sample_images, create_shapes_dataset, tmp_path_factory):
    """A directory with the files that the docs refer to, including a fine-tuned model in runs/trained."""
    directory, street = tmp_path_factory.mktemp("docs"), Image.open(sample_images / "motorcycle_left.png").reduce(2)
    images = {"street.jpg": street} | {f"images/{n}.jpg": street.reduce(2).rotate(n) for n in range(4)}
    images |= {f"imagenet/val/class {n}/0.jpg": street.crop((10 * n, 0, 10 * n + 99, 99)) for n in range(26)}
    for name, image in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name)
    detector = Detector()
    VideoWriter(directory / "clip.mp4").write_all([detector.predict(street.reduce(4), max_detections=0)] * 2)
    data = create_shapes_dataset(directory / "my-data", {"train": 2, "valid": 1})
    detector.train(data, directory / "runs/trained", epochs=1, batch_size=2)
    shutil.rmtree(directory / "runs/trained/checkpoints")
    return directory


@pytest.fixture
def working_directory(example_files, tmp_path, monkeypatch):
    """Change to a copy of `example_files`, and shorten the default training run to one epoch of small batches."""
    directory = shutil.copytree(example_files, tmp_path / "work")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(config, "_EPOCH_RANGE", (1, 1))
    monkeypatch.setitem(config._QUICK_DEFAULTS, "pyramid", config._QUICK_DEFAULTS["pyramid"]._replace(batch_size=2))
    monkeypatch.setitem(presets._IMAGE_SIZES, "rfcn3000", 128)
    return directory


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "python")])
def test_python_blocks_run(page):
    exec(read_code_blocks(page, "python"), {})


@pytest.mark.parametrize("page", [page for page in PAGES if read_commands(page)])
def test_commands_succeed(page, working_directory):
    for line in read_commands(page):
        words = shlex.split(line, comments=True)
        arguments = words[words.index("rfcn3000") + 1 :]
        cli.create_parser().parse_args(arguments)
        if not PARSE_ONLY_PATTERN.search(line):
            assert cli.main(arguments) == 0, line


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    path = ROOT / page
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = path.parent / name if name else path
        assert target.exists(), name
        assert not anchor or anchor in get_anchors(target), f"{name}#{anchor}"


def test_readme_links_to_every_page():
    assert [page for page in PAGES if f"({page})" not in read_page("README.md")] == ["README.md"]


def test_api_reference_matches_docstrings():
    actual = generate_api_reference.OUTPUT_PATH.read_text(encoding="utf-8")
    assert actual == generate_api_reference.generate_reference(), "Run `python -m scripts.generate_api_reference`."
