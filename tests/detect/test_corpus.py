import contextlib

import pytest

from jaxjac import SparsityWarning

from .corpus import CASES, FORWARD_ONLY, REVERSE_ONLY
from .judge import surplus

NONLINEAR = {"custom_vjp_clip", "odeint_vmapped"}
LOOSE = NONLINEAR | {
    "stencil_pad_modes",  # equal terms cancel
    "fft_one_axis",  # a derivative's matrix has a zero diagonal
    "at_set_duplicates",  # either value may win
    "complex_intermediate",  # real and imaginary parts aren't told apart
}
RUNS = [
    (name, mode)
    for name in CASES
    for mode, excluded in (("fwd", REVERSE_ONLY), ("rev", FORWARD_ONLY))
    if name not in excluded
]


@pytest.mark.parametrize("name, mode", RUNS)
def test_case(name, mode):
    warns = pytest.warns(SparsityWarning, match="not linear")
    with warns if name in NONLINEAR else contextlib.nullcontext():
        extra = surplus(*CASES[name](), mode)
    assert extra == 0 or name in LOOSE
