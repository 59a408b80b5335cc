"""Accelerators `sim:0`, `sim:1` and so on, which compute on the CPU and note what a real one would mind.

The backend stays registered, so this is for a process of its own.
"""

import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
# The host must wait for the result of these, or for its size.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.bincount, aten._unique2}
WAITING |= {aten.unique_dim, aten.unique_consecutive, aten.is_nonzero, aten.item}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
mixed = Counter()  # Operators that got tensors of different devices, or made float64, which MPS lacks.
waits = Counter()  # By the place in the code.


def place():
    """The innermost line of polyvlm, transformers or PEFT, and whether it is within a layer."""
    frame, found, in_layer = sys._getframe(), None, False
    while frame:
        name = frame.f_globals.get("__name__", "")
        found = found or (f"{name}:{frame.f_lineno}" if name.startswith(("polyvlm", "transformers", "peft")) else None)
        owner = type(frame.f_locals.get("self")).__name__ if frame.f_code.co_name == "forward" else ""
        in_layer |= owner.endswith(("DecoderLayer", "EncoderBlock"))
        frame = frame.f_back
    return found or "", in_layer


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def tolist(self):
        waits[place()] += 1
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


class Mode(TorchDispatchMode):
    """It also sees the operators that make a tensor from nothing."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


def run(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices, wanted = {tensor.device for tensor in tensors if isinstance(tensor, OnDevice)}, kwargs.get("device")
    if not devices and getattr(wanted, "type", None) != "sim":
        return function(*args, **kwargs)
    operator = function.overloadpacket
    indices = [tensor for tensor in args[1] if tensor is not None] if operator in INDEXING else []
    on_host = [
        tensor
        for tensor in tensors
        if tensor.device.type == "cpu" and tensor.ndim and not any(tensor is i for i in indices)
    ]
    target = wanted or (args[0].device if operator in (aten.copy_, *INDEXING) else next(iter(devices)))
    if operator not in (aten.copy_, aten._to_copy) and (len(devices) > 1 or (on_host and not wanted)):
        mixed[f"{function} at {place()[0]}"] += 1
    by_mask = any(isinstance(tensor, OnDevice) and tensor.dtype == torch.bool for tensor in indices)
    unsized = function is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if operator in WAITING or by_mask or unsized or (devices and target.type == "cpu"):
        waits[place()] += 1

    plain = tree_map(lambda leaf: leaf.held if isinstance(leaf, OnDevice) else leaf, (args, kwargs))
    output = function(*plain[0], **plain[1] | ({"device": torch.device("cpu")} if wanted else {}))
    if target.type == "cpu":
        return output
    if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(output)):
        mixed[f"float64 from {function} at {place()[0]}"] += 1
    target = torch.device("sim", target.index or 0)
    output = tree_map(lambda leaf: OnDevice(leaf, target) if isinstance(leaf, torch.Tensor) else leaf, output)
    return return_and_correct_aliasing(function, args, kwargs, output)


def install():
    _setup_privateuseone_for_python_backend("sim")
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.accelerator.empty_cache = lambda: None  # The backend has no allocator.
    return Mode()
