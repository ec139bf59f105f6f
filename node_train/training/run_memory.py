"""Counts what training keeps in memory between calls, beside what its programs take."""

import dataclasses

from ..planning.device import device_bytes
from .batches import PREFETCHED, Inputs
from .run_plan import Request
from .setup import TrainingSetup
from .state import TrainState

# Those that are prefetched, and the one that is being put together. All are in the host's memory.
WAITING_BATCHES = PREFETCHED + 1
# A second copy of a smaller state is lost in the margin.
_LEAST_DONATED_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class RunMemory:
    """Holds the sizes of what a run keeps, for one device and one shape of batch.

    Attributes:
        held: The bytes of each thing that stays on the device during an update.
        held_in_scoring: The same during an evaluation.
        host_bytes: What the host keeps, where its memory is not the device's.
        inputs_bytes: The largest inputs of any shape that may be waiting.
        donates: Whether an update overwrites the state.
    """

    held: dict[str, int]
    held_in_scoring: dict[str, int]
    host_bytes: int
    inputs_bytes: int
    donates: bool

    @classmethod
    def of(
        cls, setup: TrainingSetup, state: TrainState, inputs: Inputs, request: Request
    ) -> "RunMemory":
        state_bytes = device_bytes(state)
        model_bytes = device_bytes((state.parameters, state.model_state))
        inputs_bytes = max(device_bytes(inputs), request.largest_inputs_bytes)
        held = {
            "parameters": device_bytes(state.parameters),
            "model state": device_bytes(state.model_state),
            "frozen arrays": device_bytes(state.frozen),
            "optimiser_state": device_bytes(state.optimiser_state),
            "averaged weights": device_bytes(state.averages),
            "batch": device_bytes(inputs.batches),
            "control": device_bytes(inputs.control),
        }
        if not (setup.devices.is_accelerator or request.target):
            held["prefetched batches"] = WAITING_BATCHES * inputs_bytes
            # The best model so far, and the copies that are made while a snapshot is written.
            held["snapshot buffers"] = model_bytes + 2 * state_bytes
            # The copy that makes up for an overwritten state would cost a CPU what it saves.
            return cls(held, held, 0, inputs_bytes, donates=False)

        held["starting model"] = request.starting_model_bytes
        # At the end the best model comes back from the host, beside the last.
        in_scoring = held | {"best model": model_bytes * ("validation" in setup.evaluations)}
        # A call of several updates may have to be made again from its first, so it keeps its state.
        is_large = device_bytes(state._replace(frozen=[])) >= _LEAST_DONATED_BYTES
        donates = is_large and inputs.rows == 1
        kept_bytes = model_bytes + donates * state_bytes + WAITING_BATCHES * inputs_bytes
        snapshot_bytes = 3 * (state_bytes + model_bytes)
        return cls(held, in_scoring, kept_bytes + snapshot_bytes, inputs_bytes, donates)
