"""One command for a folder or for several signatures, and conversions with no file at all."""

import gzip
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.commands import padconv_command
from support.editing import edit
from support.files import assert_product, contents, edit_onnx, product
from support.making import onnx_file
from support.running import assert_same, data, read, run

import padconv


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models/deep").mkdir(parents=True)
    product(tmp_path / "models/a.onnx")
    product(tmp_path / "models/deep/b.ONNX", "onnx")
    (tmp_path / "models/notes.txt").write_text("no model")
    (tmp_path / "models/._a.onnx").write_bytes(b"as macOS leaves them")
    return tmp_path / "models"


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_folder_exits_with_its_worst_result_and_hides_no_other(folder, jobs):
    onnx_file(folder / "0 odd.onnx", "(float[3] x) => (float[3] y) { y = Unknown(x) }")
    (folder / "empty.onnx").write_bytes(b"")
    result = padconv_command("onnx2tflite", folder, "--jobs", jobs, "--json")
    codes = [(Path(each["source"]).name, each["exit_code"]) for each in result.json["conversions"]]
    assert codes == [("0 odd.onnx", 3), ("a.onnx", 0), ("empty.onnx", 2), ("b.ONNX", 0)]
    assert (result.code, len(result.err.splitlines())) == (2, 2)
    assert result.json["conversions"][0]["blockers"][0]["operator"] == "Unknown"
    assert_product(folder / "a.tflite")
    assert_product(folder / "deep/b.tflite")


def test_a_folder_is_mirrored_below_the_output(folder, tmp_path):
    before = contents(folder)
    assert padconv_command("onnx2tflite", folder, "-o", tmp_path / "out", "--no-verify", "--jobs", 1).code == 0
    assert_product(tmp_path / "out/deep/b.tflite")
    assert contents(folder) == before


def test_a_folder_replaces_nothing_without_force(folder):
    (folder / "a.tflite").write_bytes(b"earlier")
    result = padconv_command("onnx2tflite", folder, "--no-verify", "--jobs", 1)
    assert (result.code, "--force" in result.err, (folder / "a.tflite").read_bytes()) == (2, True, b"earlier")


@pytest.mark.parametrize(
    ("arguments", "told"),
    [(["tflite2onnx"], "no .tflite file"), (["onnx2tflite", "-o", "one.tflite"], "-o has to name a folder")],
)
def test_a_folder_that_cannot_be_meant(folder, arguments, told):
    result = padconv_command(*arguments, folder)
    assert (result.code, told in result.err) == (2, True)


def test_names_that_differ_only_in_case_would_meet_on_other_systems(folder):
    product(folder / "A.onnx.gz", "onnx")
    assert "would get one name" in padconv_command("onnx2tflite", folder).err


def _second_signature(model, _):
    other = type(model.signatureDefs[0])()
    vars(other).update(vars(model.signatureDefs[0]), signatureKey=b"../decode")
    model.signatureDefs.append(other)


def test_each_signature_gets_a_file(tmp_path):
    source = edit(product(tmp_path / "m.tflite"), _second_signature)
    result = padconv_command("tflite2onnx", source, "--json")
    names = [Path(each["output"]).name for each in result.json["conversions"]]
    assert (result.code, names) == (0, ["m.serving_default.onnx", "m.___decode.onnx"])
    assert read(tmp_path / names[1]).metadata.signature.key == "../decode"
    assert_product(tmp_path / names[1])
    assert (
        padconv_command("tflite2onnx", source, "--signature", "../decode", "--json").json["output"].endswith("m.onnx")
    )


def test_bytes_convert_both_ways_and_leave_nothing(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    lite = padconv.convert_bytes(gzip.compress(product(tmp_path / "m.onnx").read_bytes()))
    (tmp_path / "m.tflite").write_bytes(lite)
    (tmp_path / "back.onnx").write_bytes(padconv.convert_bytes(memoryview(lite), opset=13, verify=False))
    assert_product(tmp_path / "m.tflite")
    assert_product(tmp_path / "back.onnx")
    assert (read(tmp_path / "back.onnx").opset, list(scratch.iterdir())) == (13, [])


def test_bytes_that_cannot_be_converted_or_verified(tmp_path):
    with pytest.raises(padconv.InvalidInputError, match=r"^<bytes>: this is neither"):
        padconv.convert_bytes(b"hello")
    text = "(float[3,5] x) => (float[3,5] y) { s = Abs(x) t = Sub(low, s) y = Sqrt(t) }"
    never_a_number = onnx_file(tmp_path / "a.onnx", text, low=np.float32(-1)).read_bytes()
    with pytest.raises(padconv.InvalidInputError, match="no keyword 'opset'"):
        padconv.convert_bytes(never_a_number, opset=18)
    with pytest.warns(UserWarning, match="is unverified"):
        padconv.convert_bytes(never_a_number)


def test_inspect_returns_what_the_command_prints(tmp_path):
    source = product(tmp_path / "m.tflite")
    assert padconv.inspect(source) == padconv_command("inspect", source, "--json").json


@pytest.fixture
def decoder(tmp_path):
    text = """(float[batch,past,3] cache, float[batch,new,3] x, float[batch,total,1] mask) => (y)
        { all = Concat<axis=1>(cache, x) y = Mul(all, mask) }"""

    def name_the_sum(model):
        model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "past + new"

    return edit_onnx(onnx_file(tmp_path / "decoder.onnx", text), name_the_sum)


def test_a_named_dimension_is_pinned_wherever_it_occurs(decoder):
    assert padconv_command("onnx2tflite", decoder, "--dim", "past=4", "--dim", "new=1", "--dim", "batch = 2").code == 0
    lite = decoder.with_suffix(".tflite")
    assert [t.shape for t in read(lite).graph.inputs] == [(2, 4, 3), (2, 1, 3), (2, 5, 1)]
    cache, x, mask = data(2, 4, 3), data(2, 1, 3), data(2, 5, 1)
    assert_same(run(lite, cache, x, mask), [np.concatenate([cache, x], 1) * mask])


@pytest.mark.parametrize(("flag", "told"), [("size=3", "the named ones are 'batch', 'past', 'new'"), ("past", "NAME=")])
def test_a_dimension_that_is_not_there(decoder, flag, told):
    result = padconv_command("onnx2tflite", decoder, "--dim", flag)
    assert (result.code, told in result.err) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_no_process_holds_the_draft_when_it_is_renamed(tmp_path, monkeypatch, name):
    """Windows would refuse the rename, and would pass the folder's rights on to the file."""
    seen, replace = [], os.replace

    def holders(draft):
        for process in Path("/proc").glob("[0-9]*"):
            try:
                held = [os.readlink(link) for link in (process / "fd").iterdir() if link.exists()]
                if str(draft) in held or str(draft) in (process / "maps").read_text(errors="replace"):
                    yield process.name
            except OSError:  # it has ended, or is another user's
                continue

    def watched(draft, final):
        seen.append((list(holders(draft)), Path(draft).parent.stat().st_mode))
        replace(draft, final)

    (usual := tmp_path / "usual").mkdir()
    monkeypatch.setattr(os, "replace", watched)
    assert padconv_command("onnx2tflite" if name == "m.onnx" else "tflite2onnx", product(tmp_path / name)).code == 0
    assert seen == [([], usual.stat().st_mode)]
