import pytest

from rfcn3000 import Detector
from rfcn3000.training import reports


@pytest.fixture(autouse=True)
def _skip_curves(monkeypatch):
    """Plotting takes longer than a short run. Runs in module-scoped fixtures still plot."""
    monkeypatch.setattr(reports, "draw_curves", lambda history, path: None)


@pytest.fixture(scope="session")
def small_model_directory(tmp_path_factory):
    """A ResNet-18 preset, which loads and trains several times faster than the pretrained model."""
    directory = tmp_path_factory.mktemp("small_model")
    Detector.from_preset("rfcn3000", ["object"], resnet="resnet18", bins=3, device="cpu").save(directory)
    return directory


@pytest.fixture
def small_detector(small_model_directory):
    return Detector(small_model_directory, device="cpu", precision="float32")
