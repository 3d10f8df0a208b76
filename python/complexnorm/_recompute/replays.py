"""Computes tensors again, and stands in for them among autograd's saved tensors."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from .._core.call import Call, Result, State
from .._core.packing import Tensors
from .._core.torch_private import base_of, hollow_alias, outside_dynamo, version_of, without_context
from .._kernels import ops


class Replay:
    """Computes the results of one operation again. It does not keep the originals alive."""

    def __init__(self, originals: Tensors) -> None:
        self.readers = 0
        self._device = originals[0].device
        self._storages = {t.output_nr: weakref.ref(t.untyped_storage()) for t in originals}
        self._version = version_of(originals[0])
        self._reads = 0
        self._results: dict[torch.cuda.Stream | None, Tensors] = {}

    def norms(self) -> list["NormReplay"]:
        """List the norms from which the results follow."""
        raise NotImplementedError

    def _compute(self) -> Tensors:
        raise NotImplementedError

    def original_storage(self, index: int) -> UntypedStorage | None:
        return self._storages[index]()

    def gives(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the originals, and has not been written to since."""
        storage = self.original_storage(tensor.output_nr)
        return storage is tensor.untyped_storage() and version_of(tensor) == self._version

    def read(self, index: int) -> Tensor:
        """Compute the results for the first reader on a stream, and drop them after the last."""
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        results = self._results.get(stream) or self._compute()
        self._reads += 1
        if self._reads < self.readers:
            self._results[stream] = results
        else:
            self._reads = 0
            self._results.clear()
        return results[list(self._storages).index(index)]


class NormReplay(Replay):
    """Applies a norm's saved statistics to its input, in one pass and with the forward's bits."""

    def __init__(self, call: Call, result: Result) -> None:
        output = result.output
        super().__init__(output)
        # By backward, an optimiser may have changed the parameters, or FSDP may have freed them.
        weight, bias, slope = (
            tuple([tensor.detach().clone() for tensor in tensors])
            for tensors in call.differentiable()[1:]
        )
        input, state = tuple(map(Tensor.detach, call.input)), State(weight, bias, slope=slope)
        self._call = Call(input, call.form, call.spec, state)
        self._statistics = result.statistics.detach()
        self._input_versions = list(map(version_of, call.input))
        self._output_counters = list(map(hollow_alias, output))
        self._output_strides = [part.stride() for part in output]

    def norms(self) -> list["NormReplay"]:
        return [self]

    def input_is_intact(self) -> bool:
        return list(map(version_of, self._call.input)) == self._input_versions

    def writes_to_output(self, index: int) -> int | None:
        return version_of(self._output_counters[index])

    def meta_output(self, index: int) -> Tensor:
        """Make a tensor without memory that is laid out as an output is."""
        x = self._call.input[index]
        return x.new_empty_strided(x.shape, self._output_strides[index], device="meta")

    def _compute(self) -> Tensors:
        if not self.input_is_intact():
            raise RuntimeError(
                "complexnorm cannot recompute a norm's output for backward, because the norm's "
                "input has been modified by an inplace operation. Write to a clone of it, or call "
                "complexnorm.convert(model, recompute=False)."
            )
        return tuple(ops.replay(self._call, self._statistics))


class View:
    """Reads one result of a replay with the dtype, shape, strides and offset of `like`."""

    def __init__(self, replay: Replay, index: int, like: Tensor) -> None:
        replay.readers += 1
        self.replay, self.index = replay, index
        self._dtype = like.dtype
        self._placement = like.storage_offset(), like.shape, like.stride()

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._placement)

    def compute(self) -> Tensor:
        return self.on(self.replay.read(self.index).untyped_storage())


class OperationReplay(Replay):
    """Runs one operation on views of other replays' results."""

    def __init__(
        self, function: Callable[..., Tensor], operands: Sequence[View], original: Tensor
    ) -> None:
        super().__init__((original,))
        self._function, self._operands, self._strides = function, operands, original.stride()

    def norms(self) -> list[NormReplay]:
        return [norm for operand in self._operands for norm in operand.replay.norms()]

    def _compute(self) -> Tensors:
        result = self._function(*[operand.compute() for operand in self._operands])
        if result.stride() != self._strides:  # the original was computed in place, say
            result = result.new_empty_strided(result.shape, self._strides).copy_(result)
        return (result,)


class StandIn:
    """Takes the place of a saved tensor, which is a view of a result of `replay`."""

    def __init__(self, replay: Replay, saved: Tensor) -> None:
        base = base_of(saved)
        self.view = View(replay, base.output_nr, saved)
        self._bytes = base.nbytes
        self._counter, self._version = hollow_alias(saved), version_of(saved)

    def original_is_intact(self) -> bool:
        return version_of(self._counter) == self._version

    @outside_dynamo
    def unpack(self) -> Tensor:
        if not self.original_is_intact():  # torch does not check a tensor that has hooks
            raise RuntimeError(
                "complexnorm: one of the variables needed for gradient computation has been "
                "modified by an inplace operation. It is a norm's output or its activation, and "
                "torch would raise as well if it had kept the tensor."
            )
        with without_context():
            storage = self.view.replay.original_storage(self.view.index)
            # With the original's counter, a second derivative notices later writes to it.
            tensor = self._counter.detach()
            if storage is not None and storage.nbytes() == self._bytes:
                tensor.data = self.view.on(storage)
            else:
                tensor.data = self.view.compute()
            return tensor
