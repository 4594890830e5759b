"""Fake CUDA tensors that have values, for machines without a GPU.

torch's own fake tensors have none, so environments and buffers cannot run on them, and they send our
code down its path for tracing. Here a tensor stays on the CPU, with a mark on its storage. A marked
one says that it is on cuda:0, obeys CUDA's rules on mixing devices, and logs each trip to or from
the host. Such a trip makes a real GPU wait, and cannot be part of a CUDA graph.
"""

import contextlib
import traceback
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
ANSWERS = {"device": CUDA, "is_cuda": True, "is_cpu": False}
READS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal"),
    *(
        "allclose",
        "nonzero",
        "argwhere",
        "masked_select",
        "unique",
        "unique_consecutive",
        "bincount",
    ),
}
MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}


def is_marked(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _marked(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().on_gpu = True
    return result


class FakeCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.trips = []

    def _log(self, kind):
        ours = [x for x in traceback.extract_stack() if "torchrl_modules_ref" in x.filename]
        self.trips.append(f"{kind} at {ours[-1].filename}:{ours[-1].lineno}" if ours else kind)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            attribute = function.__self__.__name__
            if attribute in ANSWERS and is_marked(args[0]):
                return ANSWERS[attribute]
            result = function(*args)
            return _marked(result) if attribute == "grad" and is_marked(args[0]) else result
        if name == "numpy" and kwargs.get("force"):
            return self._move("cpu", args[0].detach()).numpy()
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "_parse_to" or name in MAY_MIX:
            return function(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        on_gpu = any(map(is_marked, tensors))
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs, on_gpu)
        if not on_gpu:
            return function(*args, **kwargs)
        self._check(name, args, tensors)
        if name.endswith("_") and not name.endswith("__"):
            return function(*args, **kwargs)  # in place
        result = function(*args, **kwargs)
        old = {x.untyped_storage() for x in tensors}
        _marked([x for x in _tensors(result) if x.untyped_storage() not in old])
        return result

    def _check(self, name, args, tensors):
        on_host = [x for x in tensors if not is_marked(x)]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in READS or (name == "where" and len(args) == 1):
            self._log(f"read by {name}")
        elif name in ("__getitem__", "__setitem__"):
            indices = _tensors(args[1])
            if not is_marked(args[0]) and any(is_marked(x) and x.ndim for x in indices):
                raise RuntimeError("indices should be either on cpu or on the same device")
            if any(x.dtype == torch.bool or not x.ndim for x in indices if is_marked(x)):
                self._log("read by an index")
            elif any(x.ndim for x in on_host):
                self._log("copy of an index or a value")
        elif name == "copy_":
            if on_host:
                self._log("copy by copy_")
        elif any(x.ndim for x in on_host) or (on_host and name in ("stack", "cat")):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device")

    def _create(self, function, args, kwargs, from_gpu):
        if torch.device(kwargs["device"]).type == "cuda":
            kwargs["device"], to_gpu = "cpu", True
        else:
            to_gpu = False
        result = function(*args, **kwargs)
        if function.__name__ in ("tensor", "as_tensor", "new_tensor") and to_gpu != from_gpu:
            self._log(f"copy by {function.__name__}")
            result = result.clone()
        return _marked(result) if to_gpu else result

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            device, dtype = torch.device(name), None
        elif args and isinstance(args[0], Tensor):
            device, dtype = CUDA if is_marked(args[0]) else args[0].device, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_marked(tensor) if device is None else device.type == "cuda"
        if moves := to_gpu != is_marked(tensor):
            self._log(f"copy by {name}")
        result = tensor.to(dtype or tensor.dtype, copy=copy or moves)
        return _marked(result) if to_gpu else result


@contextlib.contextmanager
def fake_cuda():
    """Yields the list of trips between the host and the device."""
    with (
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch("torch.cuda.synchronize"),
        FakeCuda() as mode,
    ):
        yield mode.trips
