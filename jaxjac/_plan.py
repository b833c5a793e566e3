"""The decisions made at trace time: which derivative to trace, its pattern and its coloring."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ._color import Coloring, color, lower_bound
from ._color.coloring import from_colors
from ._detect import Detection, Findings, detect, has_symmetric_hessian, judge, messages
from ._errors import ModeError, SparsityError, warn
from ._evaluate import Plan, check_format, check_format_name
from ._operators import Signature
from ._pattern import Pattern, union
from ._space import Space
from ._trace import Call, Traced, check_dtypes, trace

NAMES = {
    "fwd": "sparse_jacfwd",
    "rev": "sparse_jacrev",
    "auto": "sparse_jacobian",
    "symmetric": "sparse_hessian",
}
_ACCEPTED = {
    "fwd": ("fwd",),
    "rev": ("rev",),
    "auto": ("fwd", "rev", "both"),
    "symmetric": ("fwd", "symmetric"),
}
WASTEFUL = 4  # warn when one mode takes this many times the passes that two would,
MANY = 32  # and at least this many


@dataclasses.dataclass(frozen=True)
class Options:
    """A transform's arguments. `mode` is that of `color`, and stands for the transform."""

    mode: str
    holomorphic: bool
    allow_int: bool
    format: str
    sparsity: Any
    chunk_size: int | None
    check: bool
    max_nnz: int

    def __post_init__(self) -> None:
        check_format_name(self.format)
        chunk = self.chunk_size
        if chunk is not None and not (isinstance(chunk, int | np.integer) and chunk > 0):
            raise SparsityError(
                f"chunk_size={chunk!r} must be a positive number of colors, or None."
            )
        if not isinstance(self.sparsity, Coloring | None):
            object.__setattr__(self, "sparsity", Pattern.from_matrix(self.sparsity))
        elif self.sparsity is not None and self.sparsity.mode not in _ACCEPTED[self.mode]:
            raise SparsityError(
                f"{NAMES[self.mode]} can't use a coloring of mode {self.sparsity.mode!r}. Pass "
                f"sparsity=coloring.pattern, or color(coloring.pattern, {self.mode!r})."
            )


def make_plan(call: Call, options: Options) -> tuple[Traced, Plan]:
    """Trace, detect and color."""
    mode, given = options.mode, options.sparsity
    if mode == "symmetric":
        mode = "symmetric" if has_symmetric_hessian(call) else "fwd"
        call = call.gradient(options.holomorphic)
    modes = {"auto": ("fwd", "rev"), "rev": ("rev",)}.get(mode, ("fwd",))
    if mode == "auto" and isinstance(given, Coloring):
        modes = (given.mode,)
    traced, findings = first_supported(call, modes, options)

    pattern, detection = _find_pattern(findings, options, mode == "symmetric")
    check_format(options.format, pattern)
    if not findings.linearity.linear:
        messages.warn_nonlinear(findings.linearity.culprit)
        coloring = _one_hot(pattern, findings.mode)
    elif isinstance(given, Coloring) and (given.mode != "symmetric" or mode == "symmetric"):
        coloring = given
    else:
        coloring = color(pattern, "symmetric" if mode == "symmetric" else findings.mode)
        if mode == "auto" and findings.mode == "fwd":
            traced, detection, coloring = _try_both(call, options, traced, detection, coloring)
        elif options.mode in ("fwd", "rev"):
            _warn_if_wasteful(call, options, coloring)

    derivative = traced.derivative
    by_input = options.mode == "rev" or (
        options.mode == "auto"
        and derivative.inputs.dtype.kind == "c" != derivative.outputs.dtype.kind
    )
    return traced, Plan(
        coloring,
        detection if detection and detection.pins else None,
        findings.linearity.linear,
        Signature.of(derivative.inputs, derivative.outputs, by_input),
        options.format,
        options.chunk_size,
        options.check,
    )


def first_supported(
    call: Call, modes: tuple[str, ...], options: Options | None = None
) -> tuple[Traced, Findings]:
    """The derivative in the first of `modes` that the function has.

    Without `options`, any floating-point dtypes are accepted.
    """
    errors = []
    for mode in modes:
        try:
            return _trace_checked(call, mode, options)
        except (ModeError, _WrongDtype) as error:
            errors.append(error)
    raise errors[0].args[0] if isinstance(errors[0], _WrongDtype) else errors[0]


class _WrongDtype(Exception):
    """Holds JAX's own error for dtypes that one mode doesn't take."""


def _trace_checked(call: Call, mode: str, options: Options | None) -> tuple[Traced, Findings]:
    inputs = Space.of(call.x)
    with _dtype_errors():
        _check_dtypes(mode, options, inputs)
    traced = trace(call, mode, linearize=bool(options and (options.chunk_size or options.check)))
    with _dtype_errors():
        _check_dtypes(mode, options, inputs, traced.derivative.outputs)
    if mode == "both" and traced.derivative.has_refs:
        raise ModeError("A function that makes refs takes one mode at a time. Color it for one.")
    findings = judge(traced, "rev" if mode == "rev" else "fwd")
    if not findings.linearity.supported:
        op = next(op for op in findings.program.walk() if op.name == "custom_lin")
        raise ModeError(
            f"The function calls a custom_vjp function at {op.source}, which has no forward mode. "
            "Use sparse_jacrev or sparse_jacobian, or give it a custom_jvp rule instead."
        )
    return traced, findings


@contextlib.contextmanager
def _dtype_errors() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise _WrongDtype(error) from None


def _check_dtypes(mode: str, options: Options | None, *spaces: Space) -> None:
    if options is None:
        check_dtypes(jax.jacrev, spaces[0], holomorphic=False, allow_int=False)
        return
    if mode != "rev":
        check_dtypes(jax.jacfwd, *spaces, holomorphic=options.holomorphic)
    if mode != "fwd":
        check_dtypes(
            jax.jacrev, *spaces, holomorphic=options.holomorphic, allow_int=options.allow_int
        )


def _find_pattern(
    findings: Findings, options: Options, symmetric: bool
) -> tuple[Pattern, Detection | None]:
    given, detection = options.sparsity, None
    if given is None:
        detection = detect(findings, options.max_nnz)
        messages.warn_about(messages.locate(detection.notes, findings.program))
        pattern = detection.pattern
    else:
        pattern = given.pattern if isinstance(given, Coloring) else given
        m, n = findings.derivative.outputs.size, findings.derivative.inputs.size
        if pattern.shape != (m, n):
            raise SparsityError(
                f"sparsity= has shape {pattern.shape}, but the Jacobian's is {(m, n)}: the "
                f"function maps {n} numbers to {m}. Pass a pattern of that shape, with pytrees "
                "flattened as by ravel_pytree, or leave it out to have it detected."
            )
    return union(pattern, pattern.T) if symmetric else pattern, detection


def _try_both(
    call: Call, options: Options, traced: Traced, detection: Detection | None, forward: Coloring
) -> tuple[Traced, Detection | None, Coloring]:
    """Switch to reverse passes, or mix them in, if that saves some and the function allows it."""
    coloring = color(forward.pattern, "auto")
    if coloring.mode == "fwd" or (found := try_mode(call, "both", options)) is None:
        return traced, detection, forward
    if detection and detection.pins:  # pins belong to one program
        detection = detect(found[1], options.max_nnz)
        check_format(options.format, detection.pattern)
        coloring = color(detection.pattern, "auto")
    return found[0], detection, coloring


def try_mode(
    call: Call, mode: str, options: Options | None = None
) -> tuple[Traced, Findings] | None:
    """The derivative in another mode, if it has one that is linear."""
    try:
        traced, findings = _trace_checked(call, mode, options)
    except Exception:  # JAX has no one error for a missing or impossible transpose
        return None
    return (traced, findings) if findings.linearity.linear else None


def _warn_if_wasteful(call: Call, options: Options, coloring: Coloring) -> None:
    passes = coloring.num_colors
    if passes < MANY or passes < WASTEFUL * lower_bound(coloring.pattern, "auto"):
        return
    fewest = color(coloring.pattern, "auto").num_colors
    if passes >= WASTEFUL * fewest and try_mode(call, "both", options):
        line = "row" if coloring.mode == "fwd" else "column"
        warn(
            f"{NAMES[options.mode]} needs {passes} passes for this Jacobian, which has a dense "
            f"{line}. sparse_jacobian takes the same arguments, and needs {fewest}."
        )


def _one_hot(pattern: Pattern, mode: str) -> Coloring:
    rows, columns = map(np.arange, pattern.shape)
    return from_colors(pattern, mode, *((columns, None) if mode == "fwd" else (None, rows)))
