"""Ready-made fields. Each builder returns an Equinox module that is called as `(t, y, args)`."""

from .controlled import neural_cde
from .conv import conv_field, conv_potential
from .fourier import fourier_field
from .graph import graph_field
from .grid import reaction_diffusion
from .known import cascaded_tanks, known_field, lotka_volterra
from .latent import latent_ode
from .mlp import mlp_field, mlp_potential
from .potential import AbstractPotential
from .residual import residual_field
from .stochastic import neural_sde
from .structured import (
    augmented_field,
    corrected_linear_field,
    driven_field,
    hamiltonian_field,
    second_order_field,
)
from .transport import ot_potential
from .unet import unet_field

__all__ = [
    "AbstractPotential",
    "augmented_field",
    "cascaded_tanks",
    "conv_field",
    "conv_potential",
    "corrected_linear_field",
    "driven_field",
    "fourier_field",
    "graph_field",
    "hamiltonian_field",
    "known_field",
    "latent_ode",
    "lotka_volterra",
    "mlp_field",
    "mlp_potential",
    "neural_cde",
    "neural_sde",
    "ot_potential",
    "reaction_diffusion",
    "residual_field",
    "second_order_field",
    "unet_field",
]
