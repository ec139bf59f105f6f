"""Recovers the training state after a failed call has consumed it.

A call that may overwrite its state needs no second copy on the device, but if it fails, the state
is gone. So the host keeps a recent copy, and the batches since, from which it is computed anew.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .batches import Inputs
from .state import TrainState

# A copy is made when the last one's time is at most this share of the time since.
_COPY_SHARE = 0.02
_MOST_BATCH_BYTES = 2**28


def on_host(state: TrainState) -> TrainState:
    """Copy the state to the host. Frozen arrays are never donated, and stay where they are."""

    def copy(x: Array) -> Array | np.ndarray:
        return jnp.copy(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.array(x)

    return jax.tree.map(copy, state._replace(frozen=[]))._replace(frozen=state.frozen)


def device_copy(state: TrainState) -> TrainState:
    """Copy the state on its device, so that donation cannot delete it."""
    return jax.tree.map(jnp.copy, state._replace(frozen=[]))._replace(frozen=state.frozen)


def make_overwritable(state: TrainState) -> None:
    """Replace the state's arrays in place by copies that may be donated."""
    # The originals may be the user's, or one array may occur twice.
    for arrays in (state.parameters, state.model_state, state.optimiser_state, state.averages):
        # One at a time, so that there are never two whole states.
        for i, array in enumerate(arrays):
            arrays[i] = jnp.copy(array)


def is_lost(state: TrainState) -> bool:
    return any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state))


class HostBackup:
    def __init__(self) -> None:
        self.state: TrainState | None = None
        # The host's inputs of each call that has changed the state since.
        self.calls: list[Inputs] = []
        self._batch_bytes, self._due_s = 0, 0.0

    def before_call(self, state: TrainState) -> None:
        is_full = self._batch_bytes > _MOST_BATCH_BYTES
        started = time.perf_counter()
        if self.state is None or is_full or started >= self._due_s:
            self.state = None  # Lets go of the old copy before the new one is made.
            self.state, self.calls, self._batch_bytes = on_host(state), [], 0
            self._due_s = started + (time.perf_counter() - started) / _COPY_SHARE

    def after_call(self, inputs: Inputs | None) -> None:
        """Note a call whose state the run has moved on to. None drops the copy."""
        if inputs is None:
            self.state = None
        elif self.state is not None:
            self.calls.append(inputs)
            self._batch_bytes += sum(x.nbytes for x in jax.tree.leaves(inputs))
