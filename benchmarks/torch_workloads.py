"""The workloads in PyTorch with the same weights, differentiated through the solver's steps.

torchdiffeq has no Tsit5, so its adaptive workloads use Dopri5, and a batch shares one step size.
torchode has Tsit5, and a step size for each sample.
"""

import diffrax
import equinox as eqx
import jax
import numpy as np
import torch
import torch.nn.functional as F

# PyTorch's convolutions round to TF32 by default on a GPU, and our adaptive solves do not.
torch.backends.cudnn.allow_tf32 = False


def mlp(weights, x, activation):
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = activation(F.linear(x, weight, bias))
    return F.linear(x, *weights[-2:])


def slope(value, y):
    return torch.autograd.grad(value.sum(), y, create_graph=True)[0]


def tiny(weights, t, y):
    return mlp(weights, torch.cat([t[None], y]), torch.tanh)


def series(weights, t, y):
    return 3 * mlp(weights, y, torch.tanh) + 3 * torch.stack([-y[:, 1], y[:, 0]], 1)


def potential(weights, t, y):
    features = F.conv2d(y, weights[0], weights[1].ravel(), padding=1) * (1 + t)
    return slope(300 * mlp(weights[2:], features.logsumexp((2, 3)), F.softplus), y)


def grid(weights, t, y):
    neighbours = sum(y.roll(shift, axis) for shift in (1, -1) for axis in (0, 1))
    return 20 * (neighbours - 4 * y) + mlp(weights, y, torch.tanh)


def flow(weights, t, state):
    y = state[0]
    velocity = slope(
        100 * mlp(weights, torch.cat([t.reshape(-1, 1).expand(len(y), 1), y], 1), F.softplus), y
    )
    return velocity, -sum(slope(velocity[:, i], y)[:, i] for i in range(2))


def ode_net(weights, t, y):
    convs, norms = weights[:4], weights[4:]
    for i in (0, 2):
        y = F.relu(F.group_norm(y, min(32, y.shape[1]), *norms[i : i + 2]))
        y = torch.cat([t.expand_as(y[:, :1]), y], 1)
        y = F.conv2d(y, convs[i], convs[i + 1].ravel(), padding=1)
    return F.group_norm(y, min(32, y.shape[1]), *norms[4:])


def device_like(backend):
    """PyTorch's name for JAX's backend, or None if this PyTorch cannot use it."""
    if backend == "cpu":
        return "cpu"
    return "cuda" if torch.cuda.is_available() else None


def with_torchdiffeq(work, field, y0, ts):
    from torchdiffeq import odeint

    is_adaptive = "stepsize_controller" in work.options
    options = {"rtol": 1e-4, "atol": 1e-6} if is_adaptive else {"method": "midpoint"}
    if not is_adaptive and isinstance(work.options["solver"], diffrax.Dopri5):
        # Its Dopri5 is adaptive, and takes these steps if it can reject none.
        steps = dict.fromkeys(["first_step", "min_step", "max_step"], work.options["dt0"])
        options = {"rtol": 1e9, "atol": 1e9, "options": steps}
    return jax.tree.leaves(odeint(field, y0, ts, **options))


def with_torchode(work, field, y0, ts):
    """It takes one row of numbers for each sample."""
    import torchode

    leaves, structure = jax.tree.flatten(y0)
    samples = len(leaves[0]) if work.batched else 1

    def rows(state):
        return torch.cat([x.reshape(samples, -1) for x in jax.tree.leaves(state)], 1)

    def parts(y):
        pieces = y.split([x.numel() // samples for x in leaves], -1)
        return [p.reshape(*y.shape[:-2], *x.shape) for p, x in zip(pieces, leaves, strict=True)]

    term = torchode.ODETerm(lambda t, y: rows(field(t, structure.unflatten(parts(y)))))
    controller = torchode.IntegralController(atol=1e-6, rtol=1e-4, term=term)
    solver = torchode.AutoDiffAdjoint(
        torchode.Tsit5(term=term), controller, backprop_through_step_size_control=False
    )
    problem = torchode.InitialValueProblem(y0=rows(y0), t_eval=ts.expand(samples, -1))
    return parts(solver.solve(problem).ys.transpose(0, 1))


def gradient(name, work, device="cpu", library="torchdiffeq"):
    def tensor(x):
        return torch.tensor(np.array(x), device=device, requires_grad=True)

    field = {fn.__name__: fn for fn in (tiny, series, potential, grid, flow, ode_net)}[name]
    weights = [tensor(x) for x in jax.tree.leaves(eqx.filter(work.model, eqx.is_array))]
    y0, saveat = jax.tree.map(tensor, work.y0), work.options.get("saveat")
    ts = torch.tensor(np.array(saveat.subs.ts) if saveat else [0.0, work.t1], device=device)
    solve = {"torchdiffeq": with_torchdiffeq, "torchode": with_torchode}[library]

    def call():
        ys = solve(work, lambda t, y: field(weights, t, y), y0, ts)
        loss = sum((y if saveat else y[-1]).square().mean() for y in ys)
        grads = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        return [grad.cpu().numpy() for grad in grads]

    return call
