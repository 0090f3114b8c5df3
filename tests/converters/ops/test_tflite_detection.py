"""Non-maximum suppression, and SSD's post-processing."""

import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers
from support.rows import Fixed, Runs, built, f32, table
from support.running import data, run
from support.tensorflow import written

CORNERS = data(30, 2) / 4
BOXES = np.concatenate([CORNERS, CORNERS + np.abs(data(30, 2, seed=1)) + np.float32(0.2)], 1)
SCORES = Runs([data(30), data(30) - 1.5, data(30) - 9])
ANCHORS = np.concatenate([CORNERS, np.abs(data(30, 2, seed=2)) + np.float32(0.5)], 1)
SOME_FLAT = BOXES * f32((SCORES[0] < 0.5) | (SCORES[0] > 1))[:, None]  # LiteRT picks a box of no area again and again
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


def scored_nms(boxes, scores):
    return tf.image.non_max_suppression_with_scores(boxes, scores, MOST, 0.3, 0.0)


def soft_nms(limit, floor, sigma, boxes=BOXES, most=12):
    """A number is a constant of the file, and an array one of its inputs."""
    bounds = [x if isinstance(x, np.ndarray) else Fixed(x, np.float32) for x in (limit, floor, sigma)]
    out = [([most], np.int32), [most], ([], np.int32)]
    return built("NON_MAX_SUPPRESSION_V5", boxes, SCORES, Fixed(most, np.int32), *bounds, out=out)


ROWS = [
    soft_nms(1.0, 0.1, 0.5),
    soft_nms(0.4, -1.0, 0.1, BOXES[:, [2, 1, 0, 3]]),  # with negative scores, and boxes that are turned over
    soft_nms(f32(0.6), f32(0.2), f32(0.3), most=40),
    soft_nms(f32(0.3), 0.0, 0.0),
    soft_nms(0.0, 0.0, 0.0),
    *(soft_nms(0.5, 0.0, sigma, SOME_FLAT) for sigma in (0.0, 0.5)),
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
