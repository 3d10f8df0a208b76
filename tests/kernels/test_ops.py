"""torch.ops.complexnorm.* check their own arguments, since C++ and saved programs call them."""

import pytest
import torch

from tests.support import oracle
from tests.support.forms import FORMS, as_leaf, channels_last, parts_of, to_form

raw = torch.ops.complexnorm
OPS = ["batch_norm", "batch_norm_backward", "_normalize", "_forward", "_forward_in_place"]
OPS += ["_backward", "_update"]
LAYOUTS = {"complex": 0, "pair": 0, "last": 1, "halves": 2}
ROLES = ("weight", "bias", "slope", "running_mean", "running_cov")
CODES = {"layout": 0, "channel_dim": 1, "pooling": 0, "set_channels": 1, "statistic": 0}
CODES |= {"correction": 0, "batch_statistics": 0, **dict.fromkeys(range(4), 0)}
CODES |= {f"count of {role}": 1 for role in ROLES}
# In eval mode, as here, nothing is updated.
UPDATED = (*ROLES[3:], "counters", "momentum_tensor", "correction", "stored_eps")
UNREAD = {"_forward_in_place": UPDATED, "_backward": (*ROLES[3:], "eps")}


def good_arguments(op, device):
    """A valid value for every argument of any op, by name."""
    x = oracle.sample((4, 3, 5), device)

    def table(*shape):
        return torch.ones(shape, dtype=torch.float64, device=device)

    values = {
        **oracle.random_state(3, device),
        **{name: [x.clone()] for name in ("input", "grad_output")},
        "statistics": raw.batch_norm([x], *[None] * 6, 1e-5, True, 0, 0, 1)[1],
        "slope": table(3),
        "negative_slope": None,
        "counters": [torch.tensor(0, device=device)],
        "momentum": None,
        "momentum_tensor": table() / 2,
        "mean_packing": 0,
        "cov_packing": 0,
        "group_name": None,
        "output_mask": [True] * 4,
        "needs": [True] * 4 + [False],
        "from_output": False,
        "gathered": None,
        "all_sums": None,
        "eps": 1e-5,
        "stored_eps": 0.0,
        "batch_statistics": True,
        "whiten": True,
        "correction": 0,
        "layout": 0,
        "channel_dim": 1,
        "codes": list(CODES.values()),
    }
    values["state"] = [values[role].clone() for role in ROLES]
    if op in (raw._update.default, raw._forward_in_place.default):
        values.update({name: [values[name]] for name in ROLES[3:]})
    return {argument.name: values[argument.name] for argument in op._schema.arguments}


def spoiled(name, value, written, unread=()):
    if isinstance(value, torch.Tensor):
        yield value.int()
        yield value.new_ones(2, 7)
        if value.ndim:
            yield value[:2]
        if written and value.ndim:
            yield value[:1].expand_as(value)
        if name == "statistics":
            yield from (value.float(), value.mT.contiguous().mT)
        if name.startswith("running") and not written:
            yield None
        if value.is_cuda:
            yield value.cpu()
    elif name == "state":
        yield value[:-1]
        for i, role in enumerate(ROLES):
            for bad in () if role in unread else spoiled(role, value[i], False):
                yield [*value[:i], *([] if bad is None else [bad]), *value[i + 1 :]]
    elif name == "codes":
        yield value[1:]
        for code in CODES:
            yield from (list({**CODES, code: bad}.values()) for bad in spoiled(code, 0, False))
    elif name in ("output_mask", "needs"):
        yield [True]
    elif isinstance(value, list) and name not in ("input", "grad_output"):
        yield from ([bad] for bad in spoiled(name, value[0].float(), written) if bad is not None)
    elif isinstance(value, list):
        (x,) = value
        yield from ([x.real], [x, x], [x.real] * 3, [x.real, x.imag[:2]], [x[:, :2]], [x[0, 0]])
        yield []
    else:
        yield from {
            "eps": [-1.0, float("nan")],
            "count of bias": [-1, 2],
            "stored_eps": [-1.0],
            "correction": [2],
            "statistic": [-1, 4],
            "pooling": [-1, 2, 3],
            "set_channels": [-1, 2, 3],
            "layout": [-1, 1, 2, 3],
            "channel_dim": [-4, 3],
            "negative_slope": [0.1],
        }.get(name, [])


@pytest.mark.parametrize("name", OPS)
def test_every_bad_argument_raises_before_anything_is_written(name, device):
    op = getattr(raw, name).default
    op(*good_arguments(op, device).values())
    message = None if name == "_normalize" else "complexnorm"  # Python reads its codes first
    for argument in op._schema.arguments:
        value = good_arguments(op, device)[argument.name]
        if argument.name in UNREAD.get(name, ()):
            continue
        for bad in spoiled(argument.name, value, argument.is_write, UNREAD.get(name, ())):
            arguments = {**good_arguments(op, device), argument.name: bad}
            with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
                op(*arguments.values())
            untouched = good_arguments(op, device)
            del arguments[argument.name], untouched[argument.name]
            torch.testing.assert_close(arguments, untouched, rtol=0, atol=0)


def test_tensor_without_storage_is_refused(device):
    arguments = good_arguments(raw.batch_norm.default, device)
    arguments["weight"].untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"weight|not allocated"):
        raw.batch_norm(*arguments.values())


@pytest.mark.parametrize("training", [True, False])
def test_statistics_hold_what_the_manual_says_in_both_modes(training, device, on_cuda_kernels):
    x, state = oracle.sample((4, 3, 5), device), oracle.random_state(3, device)
    running = (None, None) if training else (state["running_mean"], state["running_cov"].mT)
    (y,), statistics = raw.batch_norm([x], None, None, None, None, *running, 0.1, True, 0, 0, 1)
    count, mean, cov, whitening = statistics.split([1, 2, 4, 4], 1)
    cov, whitening = cov.reshape(3, 2, 2), whitening.reshape(3, 2, 2)
    assert count.eq(20 if training else 0).all()
    for found, expected in zip(
        (mean, cov), oracle.moments(x) if training else running, strict=True
    ):
        is_summed_in_float32 = training and on_cuda_kernels
        oracle.assert_close(
            found, expected, torch.float32 if is_summed_in_float32 else torch.float64
        )
    regularised = cov + 0.1 * torch.eye(2, device=device, dtype=torch.float64)
    oracle.assert_close(whitening @ whitening, regularised.inverse(), torch.float64)
    oracle.assert_close(y, oracle.batch_norm(x, *running, training=training, eps=0.1))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_opcheck(form, training, device):
    state = oracle.random_state(3, device)
    parts = parts_of(to_form(channels_last(oracle.sample((4, 3, 5), device)), form))
    parameters = (state["weight"], state["bias"], torch.tensor([0.2], device=device))
    running = (None, None) if training else (state["running_mean"], state["running_cov"])
    tail = (True, 0, LAYOUTS[form], 1)
    forward = (list(as_leaf(parts)), *as_leaf(parameters), None, *running, 1e-5, *tail)
    torch.library.opcheck(raw.batch_norm.default, forward)

    statistics = raw.batch_norm(*forward)[1]
    grads = [part.contiguous() for part in parts]
    for mask in ([True] * 4, [False, True, False, False]):
        backward = (grads, list(parts), statistics, *parameters, None, mask, training, *tail)
        torch.library.opcheck(raw.batch_norm_backward.default, backward)


@pytest.mark.parametrize("name", ["_normalize", "_forward", "_backward", "_update"])
def test_opcheck_of_private_ops(name, device):
    op = getattr(raw, name).default
    arguments = good_arguments(op, device)
    if name == "_normalize":
        arguments.update(
            input=list(as_leaf(tuple(arguments["input"]))),
            state=[as_leaf(arguments["state"][0]), *arguments["state"][1:]],
        )
    torch.library.opcheck(op, tuple(arguments.values()))


def test_forward_ad_through_the_raw_op_raises_rather_than_giving_zeros(device):
    def layer(x):
        return raw.batch_norm([x], *[None] * 6, 1e-5, True, 0, 0, 1)[0][0]

    x = oracle.sample((4, 3), device)
    with pytest.raises(RuntimeError, match="forward AD"):
        torch.func.jvp(layer, (x,), (x,))


def test_differentiating_the_backward_op_raises_rather_than_dropping_a_term(device):
    arguments = good_arguments(raw.batch_norm_backward.default, device)
    arguments["weight"].requires_grad_()
    with pytest.raises(RuntimeError, match="not differentiable"):
        raw.batch_norm_backward(*arguments.values())
