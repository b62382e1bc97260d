"""What PyTorch's autograd says that a rewritten export should return."""

import copy

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


class Oracle:
    """A network as a function of the inputs, initializers and adapters that its file names."""

    def __init__(self, network, places, dtype):
        self._network, self._places, self._dtype = copy.deepcopy(network).to(dtype), places, dtype

    def outputs(self, feeds):
        return self._outputs({name: self._tensor(x) for name, x in feeds.items()})

    def answers(self, feeds, derivative, targets, sources):
        """The outputs and derivatives by name. `feeds` holds all sources, seeds and tangents."""
        given = {name: self._tensor(x) for name, x in feeds.items()}
        xs = {name: given[name].requires_grad_() for name in sources}
        # The fused kernels have no second derivatives.
        with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
            outputs = self._outputs(given)
            ys = {name: outputs[name] for name in targets}
            found = outputs | DERIVATIVES[derivative](ys, xs, given)
        return {name: x.detach().numpy() for name, x in found.items()}

    def _tensor(self, array):
        tensor = torch.tensor(array)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    def _outputs(self, given):
        own = dict(self._network.named_parameters())
        flat = torch.nn.utils.parameters_to_vector(own.values()).detach()
        for name, places in self._places.items():
            if name in given:
                flat = flat.index_put((torch.tensor(places),), given[name])
            if f"{name}.lora_A" in given:
                # In order, the places are those of nn.Linear's [outputs, inputs], as B @ A is.
                change = given[f"{name}.lora_B"] @ given[f"{name}.lora_A"]
                flat = flat.index_add(0, torch.tensor(np.sort(places, None)), change.flatten())
        pieces = flat.split([p.numel() for p in own.values()])
        parameters = {name: x.view_as(own[name]) for name, x in zip(own, pieces, strict=True)}
        inputs = tuple(given[name] for name in self._network.shapes)
        outputs = torch.func.functional_call(self._network, parameters, inputs)
        return dict(zip(self._network.outputs, outputs, strict=True))


def gradient(ys, xs, given):
    return _named("grad", _pull_back(ys, _of(ys, "grad", given), xs))


def jvp(ys, xs, given):
    seeds = {name: torch.ones_like(y, requires_grad=True) for name, y in ys.items()}
    return _named("jvp", _pull_back(_pull_back(ys, seeds, xs), _of(xs, "tangent", given), seeds))


def hvp(ys, xs, given):
    first = _pull_back(ys, _of(ys, "grad", given), xs)
    return _named("grad", first) | _named("hvp", _pull_back(first, _of(xs, "tangent", given), xs))


def jacobian(ys, xs, given):
    (y,) = ys.values()
    return _named("jacobian", _rows(y, xs))


def hessian(ys, xs, given):
    first = _pull_back(ys, _of(ys, "grad", given), xs)
    blocks = {name: _rows(first[name], {name: x})[name] for name, x in xs.items()}
    return _named("grad", first) | _named("hessian", blocks)


def _pull_back(ys, seeds, xs, again=True):
    total = sum((y * seeds[name]).sum() for name, y in ys.items())
    if not total.requires_grad:
        return {name: torch.zeros_like(x) for name, x in xs.items()}
    return torch.autograd.grad(
        total, xs, retain_graph=True, create_graph=again, materialize_grads=True
    )


def _rows(y, xs):
    units = torch.eye(y.numel(), dtype=y.dtype)
    rows = [_pull_back({"y": y}, {"y": unit.view(y.shape)}, xs, again=False) for unit in units]
    return {
        name: torch.stack([row[name] for row in rows]).view(y.shape + x.shape)
        for name, x in xs.items()
    }


def _of(values, suffix, given):
    return {name: given[f"{name}_{suffix}"] for name in values}


def _named(suffix, values):
    return {f"{name}_{suffix}": x for name, x in values.items()}


DERIVATIVES = {kind.__name__: kind for kind in (gradient, jvp, hvp, jacobian, hessian)}
