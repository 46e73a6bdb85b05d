"""Lets tests that are written with the host's tensors run on kernels that have a device of their own."""

import dataclasses

import torch

from actors_engine.gpu.device import Device
from actors_engine.gpu.kernels.interface import Matrix


class Shuttle:
    """Each operation's tensors go to the device and back. Views of one storage stay views of one storage."""

    device = Device()

    def __init__(self, ops):
        self._ops = ops

    def __getattr__(self, name):
        attribute = getattr(self._ops, name)
        if not callable(attribute) or name.startswith("pack"):
            return attribute

        def operation(*arguments, **keywords):
            storages = {}
            keywords = {key: self._over(value, storages) for key, value in keywords.items()}
            result = attribute(*(self._over(argument, storages) for argument in arguments), **keywords)
            for here, there in storages.values():
                here.copy_(there)
            return result if isinstance(result, Matrix) else None

        return operation

    def _over(self, value, storages):
        if dataclasses.is_dataclass(value) and not isinstance(value, Matrix):
            return type(value)(**{name: self._over(field, storages) for name, field in vars(value).items()})
        if not isinstance(value, torch.Tensor):
            return value
        if (key := value.untyped_storage().data_ptr()) not in storages:
            here = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
            storages[key] = here, here.to(self._ops.device.place, copy=True)
        return storages[key][1].view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())
