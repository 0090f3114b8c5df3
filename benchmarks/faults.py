"""How often `verify` names a planted fault: `python -m benchmarks.faults`."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import padconv
from benchmarks.models import Published, published
from benchmarks.mutations import KINDS, mutants
from benchmarks.running import outputs_differ
from padconv.schemas.options import VerifyOptions
from padconv.workflows.verify import compare_pairs


def planted(model: Published, folder: Path, each: int, jobs: int) -> Iterator[tuple[str, bool, padconv.Report]]:
    """For each fault that changes an output: its kind, whether verify named it, and the report."""
    lite = model.path.suffix == ".tflite"
    convert = padconv.tflite_to_onnx if lite else padconv.onnx_to_tflite
    target = folder / (model.path.name + (".onnx" if lite else ".tflite"))
    convert(model.path, target, input_shapes=model.shapes, verify=False)
    faults = [fault for fault in mutants(target, folder, each) if outputs_differ(target, fault[1], model)]
    pairs = [(model.path, mutant) for _, mutant, _ in faults]
    for (kind, _, names), report in zip(faults, compare_pairs(pairs, VerifyOptions(), jobs, folder) if pairs else ()):
        blamed = report.fault and report.fault.b
        yield kind, report.exit_code == 1 and bool(blamed) and blamed.name in names, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="a folder of more models")
    parser.add_argument("--only", default="", help="models whose name holds this")
    parser.add_argument("--each", type=int, default=2, help="faults of each kind for each model")
    args = parser.parse_args()
    total, failed, named = Counter[str](), Counter[str](), Counter[str]()
    for model in published(args.models, args.only):
        with tempfile.TemporaryDirectory() as folder:
            for kind, found, report in planted(model, Path(folder), args.each, os.cpu_count() or 1):
                for key in (kind, "all"):
                    total[key] += 1
                    failed[key] += report.exit_code == 1
                    named[key] += found
                if not found:
                    print(f"missed: {kind} in {Path(report.b).name}: {report.summary}", flush=True)
    print("| Fault | Changed an output | Exit 1 | Operator named |\n|---|---|---|---|")
    for kind in (*KINDS, "all"):
        print(f"| {kind} | {total[kind]} | {failed[kind]} | {named[kind]} |")


if __name__ == "__main__":
    main()
