"""Ready-made fields. Each builder returns an Equinox module that is called as `(t, y, args)`."""

from .conv import conv_field, conv_potential
from .grid import reaction_diffusion
from .known import cascaded_tanks, known_field, lotka_volterra
from .mlp import mlp_field, mlp_potential
from .potential import AbstractPotential
from .structured import augmented_field, driven_field, hamiltonian_field, second_order_field

__all__ = [
    "AbstractPotential",
    "augmented_field",
    "cascaded_tanks",
    "conv_field",
    "conv_potential",
    "driven_field",
    "hamiltonian_field",
    "known_field",
    "lotka_volterra",
    "mlp_field",
    "mlp_potential",
    "reaction_diffusion",
    "second_order_field",
]
