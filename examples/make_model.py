"""Write example.onnx: a small image network with a mirror pad, an edge pad and a strided SAME convolution."""

import sys

import numpy as np
import onnx
from onnx import numpy_helper, parser

model = parser.parse_model("""
<ir_version: 9, opset_import: ["" : 18]>
example (float[1, 3, 30, 41] image) => (float[1, 4, 15, 21] features) <int64[8] two = {0, 0, 2, 2, 0, 0, 2, 2}> {
    mirrored = Pad <mode = "reflect"> (image, two)
    wide = Conv (mirrored, w1)
    active = Relu (wide)
    edged = Pad <mode = "edge"> (active, two)
    smooth = AveragePool <kernel_shape = [5, 5]> (edged)
    features = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (smooth, w2)
}
""")
rng = np.random.default_rng(0)
for name, shape in {"w1": (8, 3, 5, 5), "w2": (4, 8, 3, 3)}.items():
    model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.2, shape).astype(np.float32), name))
onnx.save(model, sys.argv[1] if len(sys.argv) > 1 else "example.onnx")
