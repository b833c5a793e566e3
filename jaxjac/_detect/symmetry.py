"""Whether a Hessian is sure to be symmetric."""

import re

import jax

from .._errors import is_library_file
from .._space import Space, is_inexact
from .._trace import Call, Op
from .._trace.convert import Converter, defined_in
from .context import RULES
from .primitives import Fidelity, fidelity

# JAX's mathematical functions, as opposed to the wrappers that call a user's rule.
_JAX_MATH = re.compile(r"[/\\]_src[/\\](nn|numpy|scipy|third_party|lax(?![/\\]control_flow))[/\\]")


def has_symmetric_hessian(call: Call) -> bool:
    """Whether the output is one number, and every derivative rule on the way to it is JAX's own.

    Any other rule can break the symmetry: gradient reversal does so on purpose.
    """
    function = lambda x, others: call.function(x, others)[0]
    jaxpr, output = jax.make_jaxpr(function, return_shape=True)(call.x, call.others)
    return Space.of(output).size == 1 and all(map(_is_trusted, Converter().convert(jaxpr).walk()))


def _is_trusted(op: Op) -> bool:
    if not op.inputs or not any(is_inexact(getattr(x, "dtype", int)) for x in op.types):
        return True  # there is nothing to differentiate
    if op.name == "custom_jvp_call":
        place = defined_in(op.eqn.params["jvp_jaxpr_fun"])
        # These two have their rules behind a wrapper. Around them, a user's would nest.
        is_relu = op.eqn.params["call_jaxpr"].jaxpr.debug_info.func_name in ("relu", "relu6")
        if (
            is_relu
            and is_library_file(place, ("jax",))
            and not any(x.bodies for x in op.bodies[0].ops)
        ):
            place = defined_in(op.eqn.params["call_jaxpr"])
        return is_library_file(place, ("jax",)) and bool(_JAX_MATH.search(place))
    if op.name in ("custom_linear_solve", "call_hi_primitive"):
        return op.origin is not op.eqn  # it was made by one of JAX's functions
    if op.bodies:
        return op.name != "custom_vjp_call"
    return op.name in RULES or fidelity(op) != Fidelity.IMPURE
