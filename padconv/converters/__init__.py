"""The two pipelines. Both go through one set of IR operators, which `ir/op_defs.py` defines."""
