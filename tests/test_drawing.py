import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rfcn3000.drawing import draw_boxes
from tests.detection_factories import BOX, create_detections


def render_captions(captions, size=(400, 300), box=(100, 100, 300, 250), **options):
    image = Image.new("RGB", size, "white")
    return np.asarray(draw_boxes(image, [box] * len(captions), captions, [7] * len(captions), **options))


def compute_text_mask(pixels):
    return pixels.max(axis=2) < 128


@pytest.mark.parametrize("pair", [("кот", "пёс"), ("γάτα", "ψάρι"), ("כלב", "דגל"), ("ő", "ż")], ids=ascii)
def test_draw_boxes_with_non_ascii_caption_renders_distinct_glyphs(pair):
    with warnings.catch_warnings(action="error"):
        first, second = (render_captions([f"{name} 0.50"]) for name in pair)
    assert (first != second).any()  # Placeholder glyphs would render identically.


def test_draw_boxes_with_missing_glyph_warns_and_renders_class_id():
    with pytest.warns(UserWarning, match="fonts-noto"):
        np.testing.assert_array_equal(
            compute_text_mask(render_captions(["\U000efff0 0.50"])).sum(),
            compute_text_mask(render_captions(["#7 0.50"])).sum(),
        )


@pytest.mark.parametrize(
    ("size", "min_height", "max_height"), [((120, 90), 7, 12), ((3000, 2000), 35, 70), ((8000, 200), 12, 25)]
)
def test_draw_boxes_scales_font_with_image_size(size, min_height, max_height):
    assert (
        min_height <= compute_text_mask(render_captions(["HH"], size, (0, 0, 50, 50))).any(axis=1).sum() <= max_height
    )


def test_draw_boxes_with_long_caption_reduces_font_to_fit():
    columns = compute_text_mask(render_captions(["H" * 30], (400, 3000))).any(axis=0)
    assert (np.diff(columns.astype(int)) == 1).sum() == 30


def test_draw_boxes_with_identical_boxes_avoids_caption_overlap():
    assert (
        compute_text_mask(render_captions(["cat 0.50"] * 10)).sum()
        > 9.5 * compute_text_mask(render_captions(["cat 0.50"])).sum()
    )


@given(corners=st.lists(st.tuples(st.integers(0, 120), st.integers(0, 80)), min_size=1, max_size=60))
def test_draw_boxes_in_crowd_draws_each_caption_whole_or_not_at_all(corners):
    def count_text_pixels(corners):
        boxes = [(x, y, x + 30, y + 30) for x, y in corners]
        image = draw_boxes(Image.new("RGB", (150, 110), "white"), boxes, ["HH"] * len(boxes), [7] * len(boxes))
        return compute_text_mask(np.asarray(image)).sum()

    caption_count = count_text_pixels(corners) / count_text_pixels([(50, 50)])
    assert 1 <= round(caption_count) <= len(corners)
    assert caption_count == pytest.approx(round(caption_count), abs=0.01)


def test_draw_boxes_in_crowd_keeps_caption_of_each_class():
    image, boxes, class_ids = Image.new("RGB", (400, 300), "white"), [(100, 100, 300, 250)] * 31, [1] * 30 + [2]
    first, second = (draw_boxes(image, boxes, ["cat"] * 30 + [name], class_ids) for name in ("dog", "cow"))
    assert first != second


def test_draw_boxes_in_crowd_reduces_font_unless_font_size_is_given():
    def measure_first_line_height(caption_count, **options):
        pixels = render_captions(["HHHHHHHH"] * caption_count, (2000, 1000), (100, 100, 900, 900), **options)
        return compute_text_mask(pixels[:100]).any(axis=1).sum()

    assert measure_first_line_height(100) < 0.7 * measure_first_line_height(1)
    assert measure_first_line_height(100, font_size=40) == measure_first_line_height(1, font_size=40)


@pytest.mark.parametrize("line_width", [1, np.int64(9)])
def test_draw_boxes_with_empty_caption_draws_only_outline_of_line_width(line_width):
    is_drawn = (render_captions([""], line_width=line_width) != 255).any(axis=2)
    assert is_drawn.sum() == 201 * 151 - (201 - 2 * line_width) * (151 - 2 * line_width)


@pytest.mark.parametrize("value", [0, -1, 2.5, "2", 10**6])
@pytest.mark.parametrize("name", ["line_width", "font_size"])
def test_draw_boxes_with_invalid_size_raises(name, value):
    with pytest.raises(ValueError, match=f"{name} must be None or an integer"):
        render_captions(["cat"], **{name: value})


def test_draw_boxes_on_single_pixel_image_preserves_size():
    assert render_captions(["cat"], (1, 1), (0, 0, 1, 1)).shape == (1, 1, 3)


@pytest.mark.parametrize(
    ("labels", "scores", "expected_caption"),
    [(True, True, "{cat} 0.50"), (True, False, "{cat}"), (False, True, "0.50"), (False, False, "")],
)
def test_plot_with_options_draws_expected_caption(labels, scores, expected_caption):
    detections = create_detections(["{cat}"])
    expected = draw_boxes(detections.image, [BOX], [expected_caption], [700], line_width=1, font_size=14)
    assert detections.plot(labels=labels, scores=scores, line_width=1, font_size=14) == expected
