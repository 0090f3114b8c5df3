"""The two pipelines. Both go through one set of core operators, which `core.py` lists."""
