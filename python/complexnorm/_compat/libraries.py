"""The table: what each library's layer computes, stores and is called with."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from .._call import Conventions
from . import signatures
from .storage import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    GAMMA_BETA,
    PER_PART,
    SEPARATE,
    THREE_COLUMNS,
    StateFormat,
)

# Two arguments (re, im); real (N, 2C, ...); real (N, C, ..., 2); a complex tensor; and an object
# with the attributes real and imag. Conversion tries them in this order, the more general first:
# halves may lie along the last axis, and a drop-in for a real form takes complex tensors too.
Form = Literal["pair", "halves", "last", "complex", "object"]


class Library(NamedTuple):
    state: StateFormat
    conventions: Conventions
    form: Form
    arguments: str  # the names of those of forward
    constructor: Callable[..., signatures.Settings] = signatures.common
    options: tuple[str, ...] = ()  # the attributes that its constructor adds
    weight: float = 1.0  # initially, on the diagonal
    weight_spread: float = 0.0  # the off-diagonal starts uniform within this
    variance: float = 1.0  # initially
    counts: bool = True  # whether num_batches_tracked moves
    parts: tuple[str, ...] = ()  # the children of a split layer


_BIASED = Conventions(running_unbiased=False)
_EPS_STORED = Conventions(running_unbiased=False, eps_in_running=True, eps_in_eval=False)
_EPS_TWICE = Conventions(eps_in_running=True)
_UNBIASED = Conventions(batch_unbiased=True)
_ROOT_TWO, _ROOT_HALF = math.sqrt(2), math.sqrt(0.5)


def _split(parts: str, form: Form, argument: str, like_torch: bool = False) -> Library:
    constructor = signatures.real_batch_norm if like_torch else signatures.common
    return Library(PER_PART, Conventions(), form, argument, constructor, parts=tuple(parts.split()))


# Pickles hold these names.
LIBRARIES = {
    "se_dcunet": Library(SEPARATE, _BIASED, "pair", "xr xi", weight_spread=0.9),
    "dccrn": Library(
        SEPARATE,
        _BIASED,
        "halves",
        "inputs",
        signatures.dccrn,
        ("complex_axis",),
        weight_spread=0.9,
    ),
    "espnet_dcunet": Library(
        SEPARATE, _BIASED, "complex", "x", signatures.untracked, weight_spread=0.9
    ),
    "complexpytorch": Library(
        THREE_COLUMNS, _EPS_TWICE, "complex", "input", weight=_ROOT_TWO, variance=_ROOT_TWO
    ),
    "torchcvnn": Library(
        CHANNELS_FIRST,
        _UNBIASED,
        "complex",
        "z",
        signatures.torchcvnn,
        weight=_ROOT_HALF,
        variance=_ROOT_HALF,
        counts=False,
    ),
    "cplxmodule": Library(CHANNELS_LAST, _EPS_STORED, "object", "input"),
    "complextorch": Library(CHANNELS_LAST, _EPS_STORED, "complex", "input", weight=_ROOT_HALF),
    "speechbrain": Library(
        GAMMA_BETA,
        _EPS_STORED,
        "halves",
        "input",
        signatures.speechbrain,
        ("dim", "scale", "center", "num_complex_features"),
        weight=_ROOT_HALF,
        variance=_ROOT_HALF,
    ),
    "asteroid": _split("re_module im_module", "complex", "x", like_torch=True),
    "frcrn": _split("bn_re bn_im", "last", "x", like_torch=True),
    "pheepa_dcunet": _split("real_b im_b", "last", "x"),
    "complexnn": _split("real_bn imag_bn", "complex", "inp"),
    "complexpytorch_naive": _split("bn_r bn_i", "complex", "input"),
    "complextorch_naive": _split("bn_r bn_i", "complex", "input"),
}
