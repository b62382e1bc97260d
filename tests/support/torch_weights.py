"""Finds the parameters of a PyTorch module in its export."""

import numpy as np
import onnx
import torch


class Weights:
    """Gives each element of each parameter a value of its own, by which to find it in the file.

    The exporters rename, merge, transpose and split parameters, and reorder the gates in them.
    """

    def __init__(self, module):
        self._parameters = dict(module.named_parameters())
        values = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
        values = (values + 0.15 * torch.randn_like(values)).numpy()
        while (repeats := np.setdiff1d(range(values.size), np.unique(values, True)[1])).size:
            values[repeats] = np.nextafter(values[repeats], np.inf)
        pieces = torch.tensor(values).split([p.numel() for p in module.parameters()])
        for parameter, piece in zip(module.parameters(), pieces, strict=True):
            parameter.data = piece.view_as(parameter).clone()
        self._values, self._order = values, np.argsort(values)

    def places(self, model):
        """For each initializer made of parameters, where its elements are among all of theirs."""
        stored = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
        return {
            name: self._order[np.searchsorted(self._values, values, sorter=self._order)]
            for name, values in stored.items()
            if values.size and np.isin(values, self._values).all()
        }

    def gradients(self, model, outputs):
        """For each parameter, the sum of the gradients of all its copies in the model."""
        total = np.zeros(self._values.size)
        for name, places in self.places(model).items():
            np.add.at(total, places, outputs.get(f"{name}_grad", 0))
        pieces = np.split(total, np.cumsum([p.numel() for p in self._parameters.values()]))
        return {
            name: piece.reshape(parameter.shape)
            for (name, parameter), piece in zip(self._parameters.items(), pieces, strict=False)
        }
