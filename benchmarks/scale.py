"""How time and memory grow with a model: `python -m benchmarks.scale`. `--large` adds GPT-2 large, of 3 GB."""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.models import WORK
from benchmarks.processes import PADCONV, environment, measure


def residual_network(path: Path, nodes: int, channels: int) -> Path:
    """Blocks of a mirror pad, a convolution with weights of its own, a ReLU, a scale and a sum."""
    rng, x = np.random.default_rng(0), "x"
    graph = helper.make_graph([], "blocks", [helper.make_tensor_value_info(x, 1, [1, channels, 6, 9])], [])
    constants = {"pads": np.int64([0, 0, 1, 1] * 2), "scale": np.float32(0.7)}
    for n in range(nodes // 5):
        constants[f"w{n}"] = (rng.random((channels, channels, 3, 3), np.float32) - 0.5) / channels
        graph.node.extend(
            [
                helper.make_node("Pad", [x, "pads"], [f"p{n}"], mode="reflect"),
                helper.make_node("Conv", [f"p{n}", f"w{n}"], [f"c{n}"]),
                helper.make_node("Relu", [f"c{n}"], [f"r{n}"]),
                helper.make_node("Mul", [x, "scale"], [f"m{n}"]),
                helper.make_node("Add", [f"m{n}", f"r{n}"], [x := f"y{n}"]),
            ]
        )
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    graph.output.append(helper.make_tensor_value_info(x, 1, [1, channels, 6, 9]))
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def large_model() -> Path:
    path = WORK / "large" / "gpt2-large.onnx"
    if not path.exists():
        python = environment("torch", ["torch==2.13.0", "transformers", "onnxscript"]) / "python"
        path.parent.mkdir(exist_ok=True)
        subprocess.run([python, Path(__file__).with_name("export_gpt2.py"), path], check=True)
    return path


def both_ways(title: str, source: Path, folder: Path, *flags: str, repeats: int = 3) -> None:
    for command, target in (("onnx2tflite", folder / "there.tflite"), ("tflite2onnx", folder / "back.onnx")):
        size = sum(path.stat().st_size for path in source.parent.glob(f"{source.name}*")) / 2**20
        runs = [measure([PADCONV, command, source, "-o", target, *flags]) for _ in range(repeats)]
        cost = min(runs, key=lambda run: run.seconds)
        print(f"| {title} | `{command}` | {size:.0f} | {cost.code} | {cost.seconds:.1f} | {cost.megabytes:.0f} |")
        source = target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="needs 15 GB of disk and of memory")
    large = parser.parse_args().large
    print("| Model | Command | File (MB) | Exit | Seconds | Peak memory (MB) |\n|---|---|---|---|---|---|")
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        for nodes, channels in ((5_000, 4), (50_000, 4), (100, 320), (100, 1012)):
            source = residual_network(folder / "blocks.onnx", nodes, channels)
            both_ways(f"{nodes:,} nodes, {channels} channels", source, folder, "--no-verify")
        if large:
            both_ways("GPT-2 large", large_model(), folder, "--no-verify", repeats=1)
            both_ways("GPT-2 large, verified", large_model(), folder, repeats=1)


if __name__ == "__main__":
    main()
