"""A second device, emulated on the CPU under the name `meta`, that refuses what CUDA refuses.

A mark on each storage says that it is on that device. Unmarked ones are on the host.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FAR = torch.device("meta")
INDEXING = {"__getitem__", "__setitem__"}


def is_far(tensor):
    return getattr(tensor.untyped_storage(), "far", False)


def marked(result, far=True):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().far = far
    return result


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        far = any(map(is_far, tensors))
        if name == "__get__" and far:
            answers = {"device": FAR, "is_cpu": False}
            return (
                answers.get(function.__self__.__name__)
                if function.__self__.__name__ in answers
                else marked(function(*args))
            )
        if name in ("to", "cpu"):
            places = [x for x in (*args[1:], *kwargs.values()) if isinstance(x, torch.Tensor | torch.device | str)]
            dtypes = [
                getattr(x, "dtype", x)
                for x in (*args[1:], *kwargs.values())
                if isinstance(x, torch.Tensor | torch.dtype)
            ]
            going = name == "to" and (is_far(args[0]) if not places else self.names_it(places[0]))
            layout = kwargs.get("memory_format", torch.preserve_format)
            return marked(
                args[0].to(*dtypes or [args[0].dtype], copy=going != is_far(args[0]), memory_format=layout), going
            )
        if kwargs.get("device") is not None:
            going, kwargs["device"] = self.names_it(kwargs["device"]), "cpu"
            result = function(*args, **kwargs)
            return result if is_far(result) == going else marked(result.clone(), going)
        if far and name in ("numpy", "__array__"):
            raise RuntimeError("a device's tensor cannot be a NumPy array")
        if far and name != "copy_":
            # A device's tensor may be indexed from the host, and may meet a number that is held there.
            checked = [args[0], *args[2:]] if name in INDEXING else tensors
            if any(isinstance(x, torch.Tensor) and x.ndim and not is_far(x) for x in checked):
                raise RuntimeError(f"{name} got tensors on two devices")
        result = function(*args, **kwargs)
        return marked(result) if far and name != "copy_" else result

    @staticmethod
    def names_it(place):
        return is_far(place) if isinstance(place, torch.Tensor) else torch.device(place) == FAR
