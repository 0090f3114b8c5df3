"""Non-maximum suppression, and SSD's post-processing."""

import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers
from support.rows import Fixed, Runs, built, table
from support.running import convert, data, run
from support.tensorflow import written

from padconv import UnsupportedError

CORNERS = data(30, 2) / 4
BOXES = np.concatenate([CORNERS, CORNERS + np.abs(data(30, 2, seed=1)) + np.float32(0.2)], 1)
SCORES = Runs([data(30), data(30) - 1.5, data(30) - 9])
ANCHORS = np.concatenate([CORNERS, np.abs(data(30, 2, seed=2)) + np.float32(0.5)], 1)
MOST = 6


def post_process(background=1, **options):
    options = {
        "max_detections": MOST,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "nms_score_threshold": 0.3,
        "nms_iou_threshold": 0.4,
        "y_scale": 10.0,
        "x_scale": 8.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        **options,
    }
    scores = Runs(data(1, 30, 3 + background) - shift for shift in (0, 1.5, 9))
    out = [[1, MOST, 4], [1, MOST], [1, MOST], [1]]
    attrs = {"custom": bytes(flexbuffers.Dumps(options))}
    return built("CUSTOM:TFLite_Detection_PostProcess", data(1, 30, 4), scores, Fixed(ANCHORS), out=out, attrs=attrs)


def padded_nms(boxes, scores):
    return tuple(
        tf.raw_ops.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=MOST,
            iou_threshold=0.3,
            score_threshold=0.0,
            pad_to_max_output_size=True,
        )
    )


def scored_nms(boxes, scores, sigma=0.0):
    return tf.image.non_max_suppression_with_scores(boxes, scores, MOST, 0.3, 0.0, sigma)


ROWS = [
    written("NON_MAX_SUPPRESSION_V4", padded_nms, BOXES, SCORES),
    written(
        "NON_MAX_SUPPRESSION_V4",
        lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, MOST, 0.3, 0.0),
        BOXES,
        SCORES,
    ),
    written("NON_MAX_SUPPRESSION_V5", scored_nms, BOXES, SCORES),
    post_process(use_regular_nms=True),
    post_process(use_regular_nms=True, detections_per_class=1, background=0),
]
FAST_ROWS = [post_process(), post_process(use_regular_nms=False, background=0)]


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)


@table(FAST_ROWS)
def test_fast_suppression_zeroes_the_rows_that_litert_leaves_unwritten(row, tmp_path):
    source = row.write(tmp_path)

    def want(*feeds):
        *results, count = run(source, *feeds)
        for result in results:
            result[:, int(count[0]) :] = 0
        return [*results, count]

    assert [run(source, *feeds)[3][0] for feeds in row.runs] != [MOST] * 3
    row.want = want
    row.check(tmp_path)


def test_soft_suppression_is_refused(tmp_path):
    source = written("", lambda *inputs: scored_nms(*inputs, 0.5), BOXES, SCORES).write(tmp_path)
    with pytest.raises(UnsupportedError, match=r"NON_MAX_SUPPRESSION_V5.*soft"):
        convert(source)
