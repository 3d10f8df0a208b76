"""The table: what each library's layer computes, stores and is called with."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._core.call import Conventions, Kind
from . import constructors
from .formats import (
    COMPLEX_VECTORS,
    DIAGONAL_WEIGHT,
    GAMMA_BETA,
    MATRIX_AXES_FIRST,
    PARAMETERS,
    PER_PART,
    SEPARATE,
    THREE_COLUMNS,
    StateFormat,
)


class Library(NamedTuple):
    state: StateFormat
    conventions: Conventions
    call_style: str  # a key of styles.STYLES
    arguments: str  # the names of those of forward
    constructor: Callable[..., constructors.Configuration] = constructors.common
    options: tuple[str, ...] = ()  # the attributes that its constructor adds
    weight: float = 1.0  # initially, on the diagonal
    weight_spread: float = 0.0  # the off-diagonal starts uniform within this
    variance: float = 1.0  # initially
    counts: bool = True  # whether num_batches_tracked moves
    children: tuple[str, ...] = ()  # the names of a split layer's two real norms
    kind: Kind = "batch"


_BIASED = Conventions(running_unbiased=False)
_EPS_STORED = Conventions(running_unbiased=False, eps_in_running=True, eps_in_eval=False)
_EPS_TWICE = Conventions(eps_in_running=True)
_UNBIASED = Conventions(batch_unbiased=True)
_ROOT_TWO, _ROOT_HALF = math.sqrt(2), math.sqrt(0.5)
_SPEECHBRAIN_OPTIONS = ("dim", "scale", "center", "num_complex_features")
_COMPLEXTORCH_LAYER = Library(
    MATRIX_AXES_FIRST.only(*PARAMETERS),
    Conventions(),
    "complex",
    "input",
    constructors.complextorch_layer,
    ("normalized_shape", "elementwise_affine"),
    weight=_ROOT_HALF,
    kind="layer",
)


def _split(children: str, call_style: str, argument: str, like_torch: bool = False) -> Library:
    constructor = constructors.real_batch_norm if like_torch else constructors.common
    return Library(
        PER_PART, Conventions(), call_style, argument, constructor, children=tuple(children.split())
    )


# Pickles hold these names.
LIBRARIES = {
    "se_dcunet": Library(SEPARATE, _BIASED, "pair", "xr xi", weight_spread=0.9),
    "dccrn": Library(
        SEPARATE,
        _BIASED,
        "halves",
        "inputs",
        constructors.dccrn,
        ("complex_axis",),
        weight_spread=0.9,
    ),
    "espnet_dcunet": Library(
        SEPARATE, _BIASED, "complex", "x", constructors.untracked, weight_spread=0.9
    ),
    "complexpytorch": Library(
        THREE_COLUMNS, _EPS_TWICE, "complex", "input", weight=_ROOT_TWO, variance=_ROOT_TWO
    ),
    "torchcvnn": Library(
        COMPLEX_VECTORS,
        _UNBIASED,
        "complex",
        "z",
        constructors.torchcvnn,
        weight=_ROOT_HALF,
        variance=_ROOT_HALF,
        counts=False,
    ),
    "cplxmodule": Library(MATRIX_AXES_FIRST, _EPS_STORED, "object", "input"),
    "complextorch": Library(MATRIX_AXES_FIRST, _EPS_STORED, "complex", "input", weight=_ROOT_HALF),
    "speechbrain": Library(
        GAMMA_BETA,
        _EPS_STORED,
        "halves",
        "input",
        constructors.speechbrain,
        _SPEECHBRAIN_OPTIONS,
        weight=_ROOT_HALF,
        variance=_ROOT_HALF,
    ),
    "asteroid": _split("re_module im_module", "complex", "x", like_torch=True),
    "frcrn": _split("bn_re bn_im", "last", "x", like_torch=True),
    "pheepa_dcunet": _split("real_b im_b", "last", "x"),
    "complexnn": _split("real_bn imag_bn", "complex", "inp"),
    "complexpytorch_naive": _split("bn_r bn_i", "complex", "input"),
    "complextorch_naive": _split("bn_r bn_i", "complex", "input"),
    "complextorch_layer": _COMPLEXTORCH_LAYER,
    "complextorch_group": _COMPLEXTORCH_LAYER._replace(
        kind="group",
        constructor=constructors.complextorch_group,
        options=("num_groups", "num_channels", "affine"),
    ),
    "complextorch_rms": _COMPLEXTORCH_LAYER._replace(
        kind="rms", state=MATRIX_AXES_FIRST.only("weight")
    ),
    # In spite of its name, it pools each channel on its own.
    "speechbrain_layer": Library(
        GAMMA_BETA.only(*PARAMETERS),
        Conventions(),
        "halves",
        "input",
        constructors.speechbrain_layer,
        _SPEECHBRAIN_OPTIONS,
        weight=_ROOT_HALF,
        kind="instance",
    ),
    "complexnn_layer": _split("real_norm imag_norm", "complex", "inp")._replace(
        kind="layer", constructor=constructors.complexnn_layer
    ),
    "d2former_instance": _split("in_r in_i", "last", "x")._replace(
        kind="instance", constructor=constructors.d2former_instance
    ),
    "ifairy_rms": Library(
        DIAGONAL_WEIGHT,
        Conventions(),
        "pair",
        "hidden_states_real hidden_states_imag",
        constructors.ifairy_rms,
        ("normalized_shape",),
        kind="rms",
    ),
}


def libraries_of(*kinds: Kind) -> dict[str, Library]:
    return {name: library for name, library in LIBRARIES.items() if library.kind in kinds}
