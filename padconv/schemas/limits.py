"""Bounds that keep a small file from asking for unbounded time or memory. `docs/files.md` lists them."""

TENSOR_ELEMENTS = 2**31 - 1  # LiteRT's kernels count elements in int32
RANK = 16
NODES = 2_000_000  # after functions are expanded
NESTING = 24  # subgraphs and functions inside one another
BUILT_ELEMENTS = 2**22  # a constant that padconv builds to be larger than its inputs
BUILT_BYTES = 2**27  # all such constants of one conversion, and sparse weights beyond SPARSE_GROWTH
SPARSE_GROWTH = 64  # dense bytes of sparse weights, for each byte of the file
UNPACKED_BYTES = 2**32  # a gzip file or one bundle member
UNPACKED_GROWTH = 200  # unpacked bytes for each packed byte, beyond the first BUILT_BYTES
UNROLLED_STEPS = 256  # slices, taps or steps that one operator is written out as
