"""What a release stored opens for good. Add files to tests/checkpoints, and never change one."""

import copy
import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.drop_ins.originals import assert_same_function, is_converted, original
from tests.support import oracle

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"

PICKLED_NAMES = {
    *(f"complexnorm._layers.batch_norm.ComplexBatchNorm{rank}" for rank in ("", "1d", "2d", "3d")),
    *(
        f"complexnorm._layers.group_norm.ComplexInstanceNorm{rank}"
        for rank in ("", "1d", "2d", "3d")
    ),
    *(
        f"complexnorm._layers.convolution.ComplexConv{kind}{rank}d"
        for kind in ("", "Transpose")
        for rank in (1, 2, 3)
    ),
    "complexnorm._folding.FoldedConv",
    "complexnorm._layers.batch_norm.SyncComplexBatchNorm",
    "complexnorm._layers.group_norm.ComplexGroupNorm",
    "complexnorm._layers.layer_norm.ComplexLayerNorm",
    "complexnorm._layers.layer_norm.ComplexRMSNorm",
    "complexnorm._layers.mod_relu.ModReLU",
    "complexnorm.ComplexBatchNorm",
    "complexnorm.ComplexBatchNorm1d",
    "complexnorm.ComplexBatchNorm2d",
    "complexnorm.ComplexBatchNorm3d",
    "complexnorm.ComplexGroupNorm",
    "complexnorm.ComplexInstanceNorm",
    "complexnorm.ComplexInstanceNorm1d",
    "complexnorm.ComplexInstanceNorm2d",
    "complexnorm.ComplexInstanceNorm3d",
    "complexnorm.ComplexLayerNorm",
    "complexnorm.ComplexRMSNorm",
    "complexnorm.ModReLU",
    "complexnorm.SyncComplexBatchNorm",
    "complexnorm._collectives.GroupHandle",
    "complexnorm._sync_conversion.AnyRankBatchNorm",
    "complexnorm.compat._ChildBatchNorm1d",
    "complexnorm.compat._ChildBatchNorm2d",
    "complexnorm.compat._ChildBatchNorm3d",
    "complexnorm.compat._ConvertedBatchNorm",
    "complexnorm.compat._DropIn",
    "complexnorm.compat._Fusion",
    "complexnorm.compat._GroupNormDropIn",
    "complexnorm.compat._InferenceArithmetic",
    "complexnorm.compat._InferenceBatchNorm",
    "complexnorm.compat._InferenceModReLU",
    "complexnorm.compat._InferenceNorm",
    "complexnorm.compat._InferencePerSampleWhitening",
    "complexnorm.compat._InferenceWhitening",
    "complexnorm.compat._InvertibilityTests",
    "complexnorm.compat._LayerNormDropIn",
    "complexnorm.compat._Part",
    "complexnorm.compat._SplitDropIn",
    "complexnorm.compat._TwoNormsDropIn",
    "complexnorm.compat._WeakModule",
    "complexnorm.compat._load_proof",
    "complexnorm.compat._new_converted",
    "complexnorm.compat._open_conversion",
    "complexnorm.compat._new_fused_activation",
    "complexnorm.compat._new_ruled",
}


def load(name):
    return torch.load(CHECKPOINTS / name, weights_only=False)


def our_names_in(file):
    with zipfile.ZipFile(file) as archive:
        (entry,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        opcodes = pickletools.genops(archive.read(entry))
    names = {name.replace(" ", ".") for opcode, name, _ in opcodes if opcode.name == "GLOBAL"}
    return {name for name in names if name.startswith("complexnorm.")}


def test_the_files_hold_every_name_that_a_pickle_can_and_saving_again_adds_none():
    files = sorted(CHECKPOINTS.glob("*.pt"))
    assert set().union(*map(our_names_in, files)) == PICKLED_NAMES
    for file in files:
        torch.save(load(file.name), saved := io.BytesIO())
        assert our_names_in(saved) <= PICKLED_NAMES


def stored_model():
    return nn.Sequential(
        cn.ComplexBatchNorm1d(3, 1e-3, None, activation=nn.PReLU(3), inplace=True),
        cn.ComplexBatchNorm(3, whiten=False, use_global_stats=True),
        cn.SyncComplexBatchNorm(3, affine=False, activation=nn.LeakyReLU(0.2)),
    )


@pytest.mark.parametrize("kind", ["state_dict", "module"])
def test_checkpoint_of_format_2_opens_and_trains_on(kind):
    stored = torch.load(CHECKPOINTS / "format2_state_dict.pt")
    if kind == "module":
        model = load("format2_module.pt")
    else:
        model = stored_model()
        model.load_state_dict(stored["state"])
    assert repr(model) == repr(stored_model())
    torch.testing.assert_close(
        model.state_dict(), stored["state"], rtol=0, atol=0, check_dtype=False
    )
    oracle.assert_close(model.eval()(stored["input"].clone()), stored["eval_output"])
    model.train()(stored["input"].clone()).abs().sum().backward()
    assert model[0].num_batches_tracked == stored["state"]["0.num_batches_tracked"] + 1


def per_sample_model():
    return nn.Sequential(
        cn.ComplexGroupNorm(2, 4, activation=nn.PReLU(4)),
        cn.ComplexInstanceNorm2d(4, affine=True, whiten=False),
        cn.ComplexBatchNorm2d(4, circular=True),
        cn.ComplexLayerNorm((5, 6)),
        cn.ComplexLayerNorm(6, circular=True),
        cn.ComplexRMSNorm(6),
    )


def test_state_of_the_per_sample_norms_opens_and_means_the_same():
    stored, model = torch.load(CHECKPOINTS / "format2_per_sample_state_dict.pt"), per_sample_model()
    model.load_state_dict(stored["state"])
    oracle.assert_close(model.eval()(stored["input"]), stored["eval_output"], slack=4)


def test_pickled_drop_ins_compute_what_their_originals_do():
    layers = load("format2_drop_ins.pt")
    assert len(layers) == 14
    for name, layer in layers.items():
        truth = original(name, eps=0.05)
        truth.load_state_dict(layer.state_dict())
        assert_same_function(layer, truth, name)


@pytest.mark.parametrize(
    ("file", "count"),
    [
        ("every_name", 13),
        ("converted", 5),
        ("fused", 4),
        ("fused_chains", 7),
        ("per_sample", 20),
        ("rules", 17),
        ("third_release", 42),
        ("same_object", 4),
        ("own_modules", 13),
        ("convolutions", 9),
    ],
)
def test_every_kind_of_pickled_module_gives_the_results_of_its_release(file, count):
    entries = load(f"format2_{file}.pt")
    assert len(entries) == count
    for entry in entries.values():
        for mode in ("eval", "training"):
            output = entry["module"].train(mode == "training")(*copy.deepcopy(entry["inputs"]))
            torch.testing.assert_close(output, entry[f"{mode}_output"])
        state, expected = entry["module"].state_dict(), entry["state_after_training"]
        torch.testing.assert_close(
            {key: t.to(expected[key].dtype) for key, t in state.items()}, dict(expected)
        )


def test_pickles_of_ruled_modules_open_as_the_plain_modules():
    for entry in load("format2_rules.pt").values():
        assert not is_converted(entry["module"])


def test_pickles_of_fused_models_compute_what_is_written():
    x = torch.randn(4, 4, 96, 96)
    for name, entry in load("format2_fused_chains.pt").items():
        model = entry["module"]
        assert type(model[2]).__module__.startswith("torch.nn"), name
        y = model[:2](x)
        assert y.min() < -1, name
        assert model[2](y.clone()).min() > 0.5 * y.min(), name


def test_pickled_synchronised_layers_remember_what_they_were():
    entries = load("format2_every_name.pt")
    for name, kind in (
        ("synchronised 2d", cn.ComplexBatchNorm2d),
        ("synchronised real", nn.BatchNorm2d),
    ):
        assert type(cn.revert_sync_batchnorm(entries[name]["module"])) is kind


def test_exported_program_computes_differentiates_and_tracks():
    model = torch.export.load(CHECKPOINTS / "format2_program.pt2").module()
    stored = torch.load(CHECKPOINTS / "format2_program_results.pt")
    output = model(x := stored["input"].requires_grad_())
    output.backward(stored["grad_output"])
    torch.testing.assert_close(
        (output, x.grad, dict(model.state_dict())),
        (stored["output"], stored["grad_input"], dict(stored["state_after"])),
    )
