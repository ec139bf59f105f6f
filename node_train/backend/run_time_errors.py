"""Gives the run-time errors of diffrax and Equinox the form that `eqx.filter_jit` gives them."""

import re

import equinox as eqx
import jax


class RunTimeCheckError(eqx.EquinoxRuntimeError, jax.errors.JaxRuntimeError):
    """A check such as `eqx.error_if` has failed. Code written for either `jit` can catch it."""


def failed_check(error: BaseException) -> RunTimeCheckError | None:
    """Return the check's own message as an error, if a failed check is the cause of `error`."""
    found = re.search(r"_EquinoxRuntimeError: (.*?)(\n+-{20}|\Z)", str(error), re.S)
    return found and RunTimeCheckError(found[1])
