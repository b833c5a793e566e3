"""The interpreter: rules for operations on tangents, and lazy constants for the rest."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from .. import _compat
from .._trace import Op, Program, bind
from .._trace.convert import Converter
from . import primitives, rules
from .constants import Computed, Deferred, Leaf, Ledger, Result, is_readable, zero_operands
from .context import RULES, Context, Scope
from .graph import OneSeed
from .primitives import Fidelity
from .value import DATA, TRACED, Value


@dataclasses.dataclass(kw_only=True)
class Interpreter(Scope):
    types: Sequence[Any]
    constants: Mapping[int, Any]
    ledger: Ledger

    def __post_init__(self) -> None:
        self._leaves: dict[int, Value] = {}
        self._fidelities: dict[Op, Fidelity] = {}
        self._masks = Context(OneSeed(self.graph.max_edges))

    def run(self, program: Program, args: Sequence[Value], **changes: Any) -> list[Value]:
        before = {name: getattr(self, name) for name in changes}
        caller = self.graph.op
        vars(self).update(changes)
        results = program.interpret(args, self._leaf, self._apply)
        vars(self).update(before)
        self.graph.op = caller
        return results

    def unknown(self, v: int) -> Value:
        """An argument, or a constant that is a tracer."""
        aval = self.types[v]
        is_index = getattr(getattr(aval, "dtype", None), "kind", None) in ("b", "i", "u")
        return Value(_shape(aval), reason=TRACED if is_index else DATA)

    def _leaf(self, v: int) -> Value:
        if v not in self._leaves:
            constant = self.constants[v]
            readable = is_readable(constant)
            leaf = Leaf(self.ledger, v, self.types[v], constant) if readable else self.unknown(v)
            self._leaves[v] = leaf
        return self._leaves[v]

    def _apply(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if self.tangents.isdisjoint(op.outputs):
            return self._fold(op, operands)
        self.graph.op = op
        if not any(all(_shape(aval)) for aval in op.types):
            return [Value(_shape(aval)) for aval in op.types]
        if op.bodies:
            return self._call(op, operands)
        if self.exchange and (results := self.exchange(op, operands)):
            return results
        if not (sizes := [x.size for x in operands if x.slots]):
            return [Value(_shape(aval)) for aval in op.types]
        if op.name not in RULES or op.name in rules.WITH_BODIES:
            self.note("unknown", op)
            return rules.dense(self, op, *operands)
        results = self.apply_rule(op, operands)
        if (spread := results[0].size // max(sizes)) > 1 and op.name != "pad":
            self.note("spread", op, spread)
        return results

    def _call(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.name in rules.WITH_BODIES:
            results = self.apply_rule(op, operands)
        else:
            results = self.run(
                op.bodies[0], operands, pinnable=self.pinnable and op.name == "remat2"
            )
        if op.name != "scan" or self.tangents.issuperset(op.outputs):
            return results
        folded = self._fold(op, operands)
        return [
            x if v in self.tangents else y
            for v, x, y in zip(op.outputs, results, folded, strict=True)
        ]

    def _fold(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """The results of an operation without tangents."""
        if op.bodies:
            options = functools.partial(self._options, op, operands, self.levels, self.pinnable)
            inside = functools.cache(
                functools.partial(self._inside, op, operands, self.levels, self.pinnable)
            )
            return [
                Deferred(aval, operands, functools.partial(options, inside, i))
                if hasattr(aval, "shape")
                else Value(())
                for i, aval in enumerate(op.types)
            ]
        if op.name in primitives.COPIES and len(operands) == len(op.types):
            return operands
        if op not in self._fidelities:
            self._fidelities[op] = primitives.fidelity(op)
        fidelity = self._fidelities[op]
        if fidelity != Fidelity.IMPURE and (all(x.known for x in operands) or zero_operands(op)):
            masks = self._masks.apply_rule
            return [
                Result(self.ledger, op, i, operands, fidelity, self.pinnable, masks)
                for i in range(len(op.types))
            ]
        reason = functools.reduce(int.__or__, (x.reason for x in operands), 0)
        return [Value(_shape(aval), reason=reason or DATA) for aval in op.types]

    def _inside(
        self, op: Op, operands: Sequence[Value], levels: int, pinnable: bool
    ) -> Sequence[Value]:
        """The results of a call or a branch, found by looking into it."""
        before = self.levels, self.pinnable
        self.levels, self.pinnable = levels, pinnable
        results = self._call(op, operands)
        self.levels, self.pinnable = before
        return results

    def _options(
        self,
        op: Op,
        operands: Sequence[Value],
        levels: int,
        pinnable: bool,
        inside: Any,
        index: int,
    ) -> list[Value]:
        options = [] if op.name in ("scan", "shard_map") else [inside()[index]]
        if op.name == "scan" or all(x.known for x in operands):
            options += self._whole(op, index, operands, pinnable)
        return options

    def _whole(self, op: Op, index: int, operands: Sequence[Value], pinnable: bool) -> list[Value]:
        """One result of `op`, as a function of just the operands that it needs."""
        if op.eqn.effects or len(op.outputs) > len(op.eqn.outvars) or op.name == "shard_map":
            return []
        avals = [v.aval for v in op.eqn.invars]
        whole, constants = _compat.split_constants(
            jax.make_jaxpr(lambda *xs: bind(op, xs)[index])(*avals)
        )
        if constants:
            return []
        jaxpr, used = dce_jaxpr(whole, [True])
        needed = [x for x, use in zip(operands, used, strict=True) if use]
        if not all(x.known for x in needed):
            return [
                Value(
                    op.types[index].shape,
                    reason=functools.reduce(int.__or__, (x.reason for x in needed)),
                )
            ]
        fidelity = max(
            map(primitives.fidelity, Converter().convert(jaxpr).ops), default=Fidelity.EXACT
        )
        for v in {v for body in op.bodies for v in body.constants()}:
            self._leaf(v).value()  # enters them in the ledger
        function = lambda arrays: jax.core.eval_jaxpr(jaxpr, (), *arrays)[0]
        variable = op.outputs[index] if pinnable else None
        return [Computed(self.ledger, variable, op.types[index].shape, function, needed, fidelity)]


def _shape(aval: Any) -> tuple[int, ...]:
    return getattr(aval, "shape", ())  # tokens have none
