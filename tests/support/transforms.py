"""Every transform of torch, as a function of an op and its two inputs."""

import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

BOTH = (0, 1)


def scalar(f):
    return lambda p, v: f(p, v).sin().sum()


def direction(x):
    return torch.arange(x.numel(), dtype=x.dtype).view(x.shape).cos()


def variants(x, *sizes):
    """Slightly different copies, along new leading axes."""
    x = x.expand(*sizes, *x.shape)
    return x + 0.01 * direction(x)


def backward(f, p, v):
    p, v = p.requires_grad_(), v.requires_grad_()
    scalar(f)(p, v).backward()
    return p.grad, v.grad


def double_backward(f, p, v):
    p, v = p.requires_grad_(), v.requires_grad_()
    gradients = torch.autograd.grad(scalar(f)(p, v), (p, v), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in gradients), (p, v))


def vjp(f, p, v):
    y, pull = func.vjp(f, p, v)
    return y, pull(direction(y))


def linearize(f, p, v):
    y, push = func.linearize(f, p, v)
    return y, push(direction(p), direction(v)), push(p, -v)


def dual(f, p, v):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(p, forward_ad.make_dual(v, direction(v)))))


def inference(f, p, v):
    with torch.inference_mode():
        return f(p.clone(), v.clone())


def nested_vmap(f, p, v):
    points, verts = variants(p, 2), variants(v, 3)
    return (
        func.vmap(func.vmap(f, (0, None)), (None, 0))(points, verts),
        func.vmap(func.vmap(f, (None, 2)), (1, None))(points.movedim(0, 1), verts.movedim(0, 2)),
        func.vmap(func.vmap(f, (1, 0)), (3, None))(variants(p, 3, 2).permute(2, 0, 3, 1), verts),
    )


def second_order(outer, inner):
    def run(f, p, v):
        def two_sums(p, v):  # The cost grows with the square of the number of outputs.
            y = f(p, v)
            return torch.stack([y.sum(), (y * direction(y)).sum()])

        return outer(inner(two_sums, BOTH), BOTH)(p, v)

    return run


def checkpointed(reentrant):
    return lambda f, p, v: backward(lambda p, v: checkpoint(f, p, v, use_reentrant=reentrant), p, v)


class Wrapped(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, p, v):
        return self.f(p, v)


# Each records a graph of an op. The graph must then have the op's derivatives.
RECORDERS = {
    "export": lambda f, p, v: torch.export.export(Wrapped(f), (p, v)).module(),
    "export_decomposed": lambda f, p, v: (
        torch.export.export(Wrapped(f), (p, v)).run_decompositions().module()
    ),
    "make_fx": lambda f, p, v: make_fx(lambda p, v: f(p, v))(p, v),
}


TRANSFORMS = {
    "value": lambda f, p, v: f(p, v),
    "backward": backward,
    "double_backward": double_backward,
    "grad": lambda f, p, v: func.grad(scalar(f), BOTH)(p, v),
    "vjp": vjp,
    "jvp": lambda f, p, v: func.jvp(f, (p, v), (direction(p), direction(v))),
    "jacrev": lambda f, p, v: (func.jacrev(f, BOTH)(p, v), func.jacrev(f, 1)(p, v)),
    "jacfwd": lambda f, p, v: (func.jacfwd(f, BOTH)(p, v), func.jacfwd(f, 0)(p, v)),
    "hessian": lambda f, p, v: func.hessian(scalar(f), BOTH)(p, v),
    "linearize": linearize,
    "nested_vmap": nested_vmap,
    "vmap_jacrev": lambda f, p, v: [
        func.vmap(func.jacrev(f, BOTH), dims)(*args)
        for dims, args in [((0, None), (variants(p, 2), v)), ((None, 0), (p, variants(v, 2)))]
    ],
    "grad_vmap": lambda f, p, v: func.grad(scalar(func.vmap(f, (0, None))), BOTH)(variants(p, 3), v),
    "rev_rev": second_order(func.jacrev, func.jacrev),
    "rev_fwd": second_order(func.jacrev, func.jacfwd),
    "fwd_rev": second_order(func.jacfwd, func.jacrev),
    "fwd_fwd": second_order(func.jacfwd, func.jacfwd),
    "third_order": lambda f, p, v: func.jacfwd(func.jacrev(func.grad(scalar(f), 1)), 1)(p, v),
    "dual": dual,
    "functional_jacobian": lambda f, p, v: [
        functional.jacobian(f, (p, v), vectorize=True, strategy=s) for s in ("reverse-mode", "forward-mode")
    ],
    "functional_hessian": lambda f, p, v: [
        functional.hessian(scalar(f), (p, v), vectorize=True, outer_jacobian_strategy=s)
        for s in ("reverse-mode", "forward-mode")
    ],
    "checkpoint": checkpointed(False),
    "checkpoint_reentrant": checkpointed(True),
    "inference_mode": inference,
}
