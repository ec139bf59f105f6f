"""A message-passing network as a field on the nodes of a graph, or on particles."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..checks import require_count
from .layers import activation_of
from .mlp import Mlp
from .shapes import require_layers, require_shape


@final
class GraphField(eqx.Module):
    lift: Mlp
    # Each makes a message for every edge, and then a change of every node.
    rounds: tuple[tuple[Mlp, Mlp], ...]
    readout: eqx.nn.Linear
    edges: Int[Array, "edges 2"] | None
    positions: int = eqx.field(static=True)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, ("nodes", len(self.readout.weight)))
        edges = self._edges(args, len(y))
        senders, receivers = jnp.maximum(edges, 0).T
        is_edge = (edges >= 0).all(1, keepdims=True)
        places, features = y[:, : self.positions], y[:, self.positions :]
        offsets = places[senders] - places[receivers]
        # The constant lets particles that have only a position be lifted too.
        hidden = jax.vmap(self.lift)(jnp.pad(features, [(0, 0), (0, 1)], constant_values=1))
        for message, change in self.rounds:
            sent = jax.vmap(message)(jnp.hstack([hidden[senders], hidden[receivers], offsets]))
            received = jax.ops.segment_sum(jnp.where(is_edge, sent, 0), receivers, len(y))
            hidden += jax.vmap(change)(jnp.hstack([hidden, received]))
        # A traced edge cannot be refused, so one that is out of range fails the solve.
        return jnp.where((edges < len(y)).all(), jax.vmap(self.readout)(hidden), jnp.nan)

    def _edges(self, args: Any, nodes: int) -> Int[Array, "edges 2"]:
        given = args if eqx.is_array_like(args) else self.edges
        if given is None:
            return jnp.asarray(np.argwhere(~np.eye(nodes, dtype=bool)))
        edges = _checked(given)
        if not isinstance(given, jax.core.Tracer) and (last := np.max(given, initial=0)) >= nodes:
            raise ValueError(f"An edge names node {last}, but the state has only {nodes} nodes.")
        return edges


def _checked(given: Any) -> Int[Array, "edges 2"]:
    edges = jnp.asarray(given)
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
        raise ValueError(
            "The edges must be whole numbers of shape (edges, 2), with a sender and a receiver in "
            f"each row, not {edges.dtype}{list(edges.shape)}."
        )
    return edges


def graph_field(
    features: int,
    *,
    key: PRNGKeyArray,
    width: int = 32,
    depth: int = 2,
    edges: Any = None,
    positions: int = 0,
    activation: Callable | str = "silu",
) -> GraphField:
    """Build a field on a graph or on particles, whose state has the shape `(nodes, features)`.

    Each node sums the messages that it receives, so the field serves any number of nodes and does
    not depend on their order. It does not read the time.

    Args:
        features: The length of each node's state.
        key: The random key for the initial weights.
        width: The number of hidden units of a node and of a message.
        depth: The number of rounds of messages.
        edges: An array of shape `(edges, 2)`, with a sender and a receiver in each row. List both
            directions of an undirected edge. By default every node sends to every other. Edges
            that are passed as the solve's `args` replace these, and there a row of -1 is padding.
        positions: How many of the first features are coordinates. Only their differences are read,
            so moving all nodes together changes nothing.
        activation: A function, or the name of one in `jax.nn`, such as "gelu".
    """
    require_count("features", features)
    require_count("positions", positions, least=0)
    require_layers(width, depth)
    if positions > features:
        raise ValueError(f"positions={positions} is more than the {features} features.")
    keys = iter(jr.split(key, 2 * depth + 2))

    def net(inputs: int, depth: int = 1) -> Mlp:
        return Mlp(
            inputs, width, width, depth, key=next(keys), activation=activation_of(activation)
        )

    return GraphField(
        lift=net(features - positions + 1, depth=0),
        rounds=tuple((net(2 * width + positions), net(2 * width)) for _ in range(depth)),
        readout=eqx.nn.Linear(width, features, key=next(keys)),
        edges=None if edges is None else _checked(edges),
        positions=positions,
    )
