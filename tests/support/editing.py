"""Edit a TFLite file through LiteRT's own object API, which knows a newer schema than padconv does."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(bytearray(data))


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def edit(path, change):
    """Rewrite the file after `change(model, main_subgraph)`."""
    model = unpack(path.read_bytes())
    change(model, model.subgraphs[0])
    path.write_bytes(pack(model))
    return path


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


def make_sparse(model, tensor):
    """Store a float matrix as compressed rows."""
    buffer = model.buffers[tensor.buffer]
    dense = buffer.data.view(np.float32).reshape(tensor.shape)
    rows, columns = np.nonzero(dense)
    compressed = table(
        "DimensionMetadata",
        format=1,
        arraySegmentsType=1,
        arraySegments=table("Int32Vector", values=np.searchsorted(rows, range(len(dense) + 1)).tolist()),
        arrayIndicesType=3,
        arrayIndices=table("Uint8Vector", values=columns.tolist()),
    )
    levels = [table("DimensionMetadata", denseSize=len(dense)), compressed]
    tensor.sparsity = table("SparsityParameters", traversalOrder=[0, 1], dimMetadata=levels)
    buffer.data = dense[rows, columns].view(np.uint8)
