"""What a release promised: its names, its signatures and its schemas."""

import inspect
import pkgutil

import torch
from torch import nn

import complexnorm as cn

LAYER = (
    "num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, device=None, "
    "dtype=None, *, whiten=True, layout=None, channel_dim=1, activation=None, inplace=False, "
    "use_global_stats=False, bias=True, circular=False"
)
OPTIONS = "bias=True, whiten=True, circular=False, layout=None, channel_dim=1, activation=None"
INSTANCE = f"num_features, eps=1e-05, *, affine=False, device=None, dtype=None, {OPTIONS}"
CONV_END = "padding_mode='zeros', device=None, dtype=None, *, layout=None"
CONV_START = "in_channels, out_channels, kernel_size, stride=1, padding=0"
CONVS = {
    "Conv": f"{CONV_START}, dilation=1, groups=1, bias=True, {CONV_END}",
    "ConvTranspose": f"{CONV_START}, output_padding=0, groups=1, bias=True, dilation=1, {CONV_END}",
}
SIGNATURES = {
    **{f"Complex{kind}{rank}d": CONVS[kind] for kind in CONVS for rank in (1, 2, 3)},
    "fuse_conv_bn_eval": "conv, norm",
    "ComplexBatchNorm": LAYER,
    "ComplexBatchNorm1d": LAYER,
    "ComplexBatchNorm2d": LAYER,
    "ComplexBatchNorm3d": LAYER,
    "ComplexGroupNorm": (
        f"num_groups, num_channels, eps=1e-05, affine=True, device=None, dtype=None, *, {OPTIONS}"
    ),
    "ComplexInstanceNorm": INSTANCE,
    "ComplexInstanceNorm1d": INSTANCE,
    "ComplexInstanceNorm2d": INSTANCE,
    "ComplexInstanceNorm3d": INSTANCE,
    "ComplexLayerNorm": (
        "normalized_shape, eps=1e-05, elementwise_affine=True, bias=True, device=None, dtype=None, "
        "*, whiten=True, circular=False, layout=None"
    ),
    "ComplexRMSNorm": (
        "normalized_shape, eps=1e-05, elementwise_affine=True, device=None, dtype=None, *, "
        "layout=None"
    ),
    "ComplexNorm": "*args, **kwargs",
    "ModReLU": "num_features=1, init=0.0, device=None, dtype=None, *, layout=None, channel_dim=1",
    "ops.mod_relu": "input, bias, *, layout=None, channel_dim=1",
    "SyncComplexBatchNorm": (
        "num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, "
        "device=None, dtype=None, *, process_group=None, **options"
    ),
    "build_info": "",
    "compat.drop_in": "name, *args, **kwargs",
    "compat.names": "",
    "convert": "model, *, strict=False, example=None, verbose=False, rules=None",
    "for_inference": "model",
    "convert_sync_batchnorm": "model, process_group=None",
    "ops.complex_batch_norm": (
        "input, running_mean, running_cov, weight=None, bias=None, training=False, momentum=0.1, "
        "eps=1e-05, *, whiten=True, layout=None, channel_dim=1, negative_slope=None, "
        "inplace=False, circular=False"
    ),
    "ops.complex_group_norm": (
        "input, num_groups, weight=None, bias=None, eps=1e-05, *, whiten=True, circular=False, "
        "layout=None, channel_dim=1, negative_slope=None"
    ),
    "ops.complex_layer_norm": (
        "input, normalized_shape, weight=None, bias=None, eps=1e-05, *, whiten=True, "
        "circular=False, layout=None"
    ),
    "ops.complex_rms_norm": "input, normalized_shape, weight=None, eps=1e-05, *, layout=None",
    "revert_sync_batchnorm": "model",
    "scratch.reset_peak": "",
    "scratch.set_limit": "n",
    "scratch.stats": "",
    "update_bn": "loader, model, device=None",
}
SCHEMAS = [
    "complexnorm::batch_norm(Tensor[] input, Tensor? weight, Tensor? bias, Tensor? slope, "
    "float? negative_slope, Tensor? running_mean, Tensor? running_cov, float eps, bool whiten, "
    "int correction, int layout, int channel_dim) -> (Tensor[] output, Tensor statistics)",
    "complexnorm::batch_norm_backward(Tensor[] grad_output, Tensor[] input, Tensor statistics, "
    "Tensor? weight, Tensor? bias, Tensor? slope, float? negative_slope, bool[] output_mask, "
    "bool batch_statistics, bool whiten, int correction, int layout, int channel_dim) -> "
    "(Tensor[] grad_input, Tensor? grad_weight, Tensor? grad_bias, Tensor? grad_slope)",
]


def public_signatures(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_signatures(value, f"{prefix}{name}.")
        else:
            parameters = inspect.signature(value).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in parameters]
            yield prefix + name, str(inspect.Signature(bare))[1:-1]


def test_public_names_and_signatures_are_exactly_these():
    assert dict(public_signatures(cn)) == SIGNATURES
    assert set(cn.__all__) == {name.split(".")[0] for name in SIGNATURES}
    modules = [module.name for module in pkgutil.iter_modules(cn.__path__)]
    assert [name for name in modules if name[0] != "_"] == ["compat", "ops", "scratch"]


def test_layers_add_only_their_arguments_and_state_to_a_module():
    added = set(dir(cn.SyncComplexBatchNorm(3))) - set(dir(nn.Module()))
    arguments = set(inspect.signature(cn.ComplexBatchNorm).parameters) - {"device", "dtype"}
    methods = {"reset_parameters", "reset_running_stats", "process_group"}
    state = set(cn.ComplexBatchNorm(3).state_dict())
    assert {name for name in added if name[0] != "_"} == arguments | methods | state


def test_per_sample_layers_add_only_their_arguments_and_state_too():
    layers = cn.ComplexGroupNorm(1, 3), cn.ComplexInstanceNorm(3), cn.ComplexLayerNorm(3)
    for layer in (*layers, cn.ComplexRMSNorm(3)):
        added = {name for name in set(dir(layer)) - set(dir(nn.Module())) if name[0] != "_"}
        arguments = set(inspect.signature(type(layer)).parameters) - {"device", "dtype"}
        assert added == arguments | {"weight", "reset_parameters"}


def test_public_ops_are_exactly_these():
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas()]
    ours = [schema for schema in schemas if schema.startswith("complexnorm::")]
    assert sorted(s for s in ours if not s.startswith("complexnorm::_")) == SCHEMAS
