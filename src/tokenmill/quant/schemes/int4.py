"""INT4 layers. Every producer packs the codes in its own way."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tokenmill.checkpoint.module import StoredModule
from tokenmill.errors import ModelError
from tokenmill.kernels.fp4 import pack_nibbles, unpack_nibbles
from tokenmill.kernels.launch import cdiv
from tokenmill.quant.formats.int4 import MIDDLE, Int4Weight
from tokenmill.quant.schemes.base import Scheme

_WORD = 8  # codes in an int32
_ONES = 0x11111111  # a word of them
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's columns


@dataclass(frozen=True)
class Int4Scheme(Scheme):
    format = "int4"

    group: int | None  # None: one scale for each row
    symmetric: bool
    reordered: bool = False  # whether a tensor must give each input's group

    def check_shape(self, module: str, inputs: int) -> None:
        if inputs % _WORD:
            raise ModelError(f"{module} has {inputs} inputs, but INT4 needs a multiple of {_WORD}")

    def imitate(self, plain: Tensor) -> Int4Weight:
        inputs = plain.shape[1]
        group = self._group_of(inputs)
        weight = Int4Weight.quantize(plain, group, symmetric=self.symmetric)
        if not self.reordered or group == inputs:
            return weight
        # One order for each width: layers that share their input also share its order.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        return replace(weight, order=order.to(plain.device))

    def _group_of(self, inputs: int) -> int:
        return min(self.group or inputs, inputs)

    def _groups_in(self, module: StoredModule) -> int:
        return cdiv(module.inputs, self._group_of(module.inputs))

    def _weight(
        self,
        module: StoredModule,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        order: Tensor | None = None,
    ) -> Int4Weight:
        if zeros is not None and (zeros == MIDDLE).all():
            zeros = None
        if order is not None:
            device = module.reader.device
            codes = pack_nibbles(unpack_nibbles(codes.to(device))[:, order.to(device)])
        return Int4Weight(codes, scales, zeros, self._group_of(module.inputs), order)

    def _read_order(self, module: StoredModule, role: str) -> Tensor | None:
        """The inputs sorted by group, unless they already are."""
        if not self.reordered and not module.has(role):
            return None
        stored = module.tensor(role, (module.inputs,), torch.int32, torch.int64).long()
        groups, order = stored.sort(stable=True)
        size = self._group_of(module.inputs)
        if not groups.equal(torch.arange(module.inputs) // size):
            raise module.fault(role, f"does not put the inputs into groups of {size}")
        return None if stored.equal(groups) else order


@dataclass(frozen=True)
class PackedInt4Scheme(Int4Scheme):
    """compressed-tensors: codes are packed along the inputs, and zero points along the outputs."""

    def read(self, module: StoredModule) -> Int4Weight:
        outputs, inputs, groups = module.outputs, module.inputs, self._groups_in(module)
        words = module.tensor("weight_packed", (outputs, inputs // _WORD), torch.int32)
        if module.has("weight_shape"):
            shape = module.tensor("weight_shape", (2,), torch.int64, torch.int32).tolist()
            if shape != [outputs, inputs]:
                raise module.fault(
                    "weight_shape", f"is {shape}, but the config implies {[outputs, inputs]}"
                )
        return self._weight(
            module,
            words.view(torch.uint8),
            module.scales("weight_scale", outputs, groups),
            self._read_zeros(module, "weight_zero_point", groups),
            self._read_order(module, "weight_g_idx"),
        )

    def _read_zeros(self, module: StoredModule, role: str, groups: int) -> Tensor | None:
        if self.symmetric:
            module.pass_over_zeros(role)
            return None
        if module.dtype(role) == torch.int8:  # older releases do not pack them
            signed = module.tensor(role, (module.outputs, groups), torch.int8)
            if signed.amin() < -MIDDLE or signed.amax() >= MIDDLE:
                raise module.fault(role, "holds a zero point that does not fit 4 bits")
            return (signed + MIDDLE).view(torch.uint8)
        words = module.tensor(role, (cdiv(module.outputs, _WORD), groups), torch.int32)
        return _unpack(words.T)[:, : module.outputs].T


@dataclass(frozen=True)
class AwqScheme(Int4Scheme):
    """Everything is transposed, and packed along the outputs with the even ones first."""

    def read(self, module: StoredModule) -> Int4Weight:
        outputs, inputs, groups = module.outputs, module.inputs, self._groups_in(module)
        words = module.tensor("qweight", (inputs, cdiv(outputs, _WORD)), torch.int32)
        zeros = module.tensor("qzeros", (groups, cdiv(outputs, _WORD)), torch.int32)
        return self._weight(
            module,
            pack_nibbles(_unpack_awq(words.to(module.reader.device))[:outputs]),
            module.scales("scales", groups, outputs).T,
            _unpack_awq(zeros)[:outputs],
        )


@dataclass(frozen=True)
class GptqScheme(Int4Scheme):
    """Everything is transposed; codes are packed along the inputs, zero points along the outputs.

    Version 1 stores each zero point less one. AutoGPTQ takes that from each nibble and GPTQModel
    from a whole word, where a zero point of 0 borrows from its neighbour.
    """

    zeros_lowered: Literal["by nibble", "by word"] | None = None

    def read(self, module: StoredModule) -> Int4Weight:
        outputs, inputs, groups = module.outputs, module.inputs, self._groups_in(module)
        words = module.tensor("qweight", (inputs // _WORD, outputs), torch.int32)
        return self._weight(
            module,
            _bytes_of(words.to(module.reader.device).T),
            module.scales("scales", groups, outputs).T,
            self._read_zeros(module, groups),
            self._read_order(module, "g_idx"),
        )

    def _read_zeros(self, module: StoredModule, groups: int) -> Tensor | None:
        stored = module.tensor("qzeros", (groups, cdiv(module.outputs, _WORD)), torch.int32)
        zeros = _unpack(stored + _ONES if self.zeros_lowered == "by word" else stored)
        if self.zeros_lowered == "by nibble":
            zeros = (zeros + 1) & 15
        zeros = zeros.T[: module.outputs]
        # Most loaders never read those of symmetric weights, so published files hold the other
        # version's, or a filler. Zero points that vary are real, even where `sym` is set.
        return None if self.symmetric and zeros.amin() == zeros.amax() else zeros


@dataclass(frozen=True)
class SignedInt4Scheme(Int4Scheme):
    """ModelOpt: codes in two's complement, a byte for each two outputs."""

    def read(self, module: StoredModule) -> Int4Weight:
        outputs, inputs = module.outputs, module.inputs
        pairs = module.tensor("weight", (cdiv(outputs, 2), inputs), torch.uint8)
        codes = unpack_nibbles(pairs.to(module.reader.device).T).T[:outputs] ^ MIDDLE
        scales = module.scales("weight_scale", outputs, self._groups_in(module))
        return self._weight(module, pack_nibbles(codes), scales, None)


def _bytes_of(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _unpack(words: Tensor) -> Tensor:
    """Int32 [rows, n] -> uint8 [rows, 8 n], the lowest nibble first."""
    return unpack_nibbles(_bytes_of(words))


def _unpack_awq(words: Tensor) -> Tensor:
    """Int32 [rows, n] -> uint8 [8 n, rows]."""
    return _unpack(words).view(len(words), -1, _WORD)[..., _AWQ_PLACES].flatten(1).T
