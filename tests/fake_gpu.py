"""A CUDA device on any machine. Its tensors hold no data, and take torch's CUDA branches.

Reading a value back from it, or mixing its tensors with the CPU's, is an error.
"""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
_WAITING = ("cpu", "numpy", "tolist", "item", "nonzero", "__bool__", "__int__", "__float__")


class _NeverWaits(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        on_gpu = args and isinstance(args[0], FakeTensor) and args[0].is_cuda
        assert not (on_gpu and func.__name__ in _WAITING), f"{func.__name__} waits for the GPU"
        return func(*args, **(kwargs or {}))


@contextmanager
def fake_gpu(free_bytes=8 << 30):
    stand_ins = {
        "torch.cuda.mem_get_info": lambda device: (free_bytes, free_bytes),
        "torch.cuda.memory_reserved": lambda device: 0,
        "torch.cuda.memory_allocated": lambda device: 0,
        "torch.cuda.is_bf16_supported": lambda **_: False,  # autocast needs a driver
        "torch.cuda.manual_seed": lambda seed: None,
        "torch.random.fork_rng": lambda *_, **__: nullcontext(),
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch._fused_sgd_": lambda *_, **__: None,  # it has no fake form
        "torch.autograd._engine_run_backward": _run_backward,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        # It would log each error that `_release` passes over.
        stack.enter_context(mock.patch("torch._subclasses.fake_tensor.log.exception"))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_NeverWaits())
        yield


def moved(model):
    """`model.to(CUDA)`, which cannot swap real weights for fake ones."""

    def fake(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)

    fakes = {id(buffer): fake(buffer) for buffer in model.buffers()}
    fakes |= {id(w): torch.nn.Parameter(fake(w), w.requires_grad) for w in model.parameters()}
    return copy.deepcopy(model, fakes)


def _run_backward(outputs, slopes, keep_graph, create_graph, inputs, *_, accumulate_grad, **__):
    """autograd's walk over the graph, whose own asks the driver for its streams."""
    roots = [GradientEdge(output.grad_fn, output.output_nr) for output in outputs]
    order = _in_order([root.node for root in roots])
    leaves = {id(node.variable): node for node in order if hasattr(node, "variable")}
    wanted = [GradientEdge(x.grad_fn or leaves.get(id(x)), x.output_nr) for x in inputs or ()]
    leading = set()  # the nodes below which lies a wanted one
    ends = {edge.node for edge in wanted} - {None}
    for node in reversed(order):
        if any(below in leading or below in ends for below, _ in node.next_functions):
            leading.add(node)

    sums = {}

    def add(node, place, slope):
        if node is not None and slope is not None:
            like = node._input_metadata[place]
            slope = slope.sum_to_size(like.shape).to(like.dtype)
            sums[node, place] = sums[node, place] + slope if (node, place) in sums else slope

    with torch.set_grad_enabled(create_graph):
        for root, slope in zip(roots, slopes, strict=True):
            add(root.node, root.output_nr, slope)
        for node in order:
            if not (accumulate_grad or node in leading):
                continue
            take = sums.get if node in ends else sums.pop
            arrived = [take((node, place), None) for place in range(len(node._input_metadata))]
            if all(slope is None for slope in arrived):
                continue
            if hasattr(node, "variable"):
                weight = node.variable
                weight.grad = arrived[0] if weight.grad is None else weight.grad + arrived[0]
                continue
            results = getattr(node, "apply", node)(*arrived)
            results = results if isinstance(results, tuple) else [results]
            for (below, place), slope in zip(node.next_functions, results, strict=False):
                add(below, place, slope)
            if not keep_graph:
                _release(node)
    return tuple(sums.get((edge.node, edge.output_nr)) for edge in wanted)


def _release(node):
    """Frees what it saved for this pass, as autograd does, so that counted bytes are true."""
    for name in _saved_names(type(node)):
        with suppress(RuntimeError, AttributeError):  # it saved nothing there
            getattr(node, name).register_hooks(lambda tensor: None, lambda nothing: None)


@cache
def _saved_names(kind):
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _in_order(roots):
    """Each node after all that feed it a gradient."""
    feeders, waiting, seen = Counter(), list(set(roots)), set(roots)
    while waiting:
        for below, _ in waiting.pop().next_functions:
            if below is not None:
                feeders[below] += 1
                if below not in seen:
                    seen.add(below)
                    waiting.append(below)
    order = [root for root in dict.fromkeys(roots) if not feeders[root]]
    for node in order:
        for below, _ in node.next_functions:
            if below is not None:
                feeders[below] -= 1
                if not feeders[below]:
                    order.append(below)
    return order
