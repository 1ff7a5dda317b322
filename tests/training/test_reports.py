import pytest
from PIL import Image

from rfcn3000.training.reports import draw_curves, write_history

HISTORY = [{"step": 1, "roi_box": 0.123456}, {"step": 2, "roi_box": 0.1, "ap50": 0.5, "ap": 0.25}]


def test_write_history_leaves_the_metrics_of_unvalidated_rows_empty(tmp_path):
    write_history(HISTORY, tmp_path / "history.csv")
    assert (tmp_path / "history.csv").read_text().split() == ["step,roi_box,ap50,ap", "1,0.12346,,", "2,0.1,0.5,0.25"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_draw_curves_accepts_a_history_without_metrics(tmp_path):
    draw_curves(HISTORY[:1], tmp_path / "curves.png")
    assert Image.open(tmp_path / "curves.png").width > 500
