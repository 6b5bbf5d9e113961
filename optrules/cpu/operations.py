"""Each elementwise operation as LLVM instructions, with NumPy's meaning."""

import math

import numpy as np
from llvmlite import ir

from optrules.plan.dataflow import COMPARISONS, FOLDS, IN_LIBM, OPERATORS

BIT = ir.IntType(1)
WORD = ir.IntType(64)
TYPES = {"bool": BIT, "float32": ir.FloatType(), "float64": ir.DoubleType()}
TYPES |= {f"int{bits}": ir.IntType(bits) for bits in (8, 16, 32, 64)}

# LLVM knows these functions of libm, and can do most of them on vectors.
_INTRINSICS = ("sqrt", "exp", "log", "sin", "cos", "pow", "floor", "ceil", "trunc", "rint", "round")
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "true_div": "fdiv", "neg": "fneg"}
_ON_INTEGERS = {x: x for x in ("add", "sub", "mul", "neg", "and_", "or_", "xor")}
_ON_INTEGERS["invert"] = "not_"
_ON_BOOLS = _ON_INTEGERS | {"add": "or_"}


class Operations:
    """Works on operands of one dtype. Results have that dtype, or are bits."""

    def __init__(self, builder: ir.IRBuilder, dtype: str) -> None:
        self._builder, self._dtype, self._type = builder, dtype, TYPES[dtype]
        self._kind = np.dtype(dtype).kind

    def __call__(self, op: str, *args: ir.Value) -> ir.Value:
        builder, floats = self._builder, self._kind == "f"
        direct = {"f": _ON_FLOATS, "i": _ON_INTEGERS, "b": _ON_BOOLS}[self._kind]
        if op in direct:
            return getattr(builder, direct[op])(*args)
        if op in COMPARISONS and op in OPERATORS:
            on_floats = builder.fcmp_unordered if op == "neq" else builder.fcmp_ordered
            compare = {"f": on_floats, "i": builder.icmp_signed, "b": builder.icmp_unsigned}
            return compare[self._kind](OPERATORS[op], *args)
        if op in IN_LIBM and floats:
            return self._from_libm(IN_LIBM[op], *args)
        if op in (*IN_LIBM, "true_div", "reciprocal", "sigmoid") and not floats:
            wide = Operations(builder, "float64")
            return wide.cast(wide(op, *(self.cast(x, "float64") for x in args)), self._dtype)
        return getattr(self, f"_{op}")(*args)

    def cast(self, x: ir.Value, dtype: str) -> ir.Value:
        builder, target, kinds = self._builder, TYPES[dtype], self._kind + np.dtype(dtype).kind
        if dtype == self._dtype:
            return x
        if dtype == "bool":
            return self("neq", x, self._type(0))
        if kinds == "fi":  # Out of range, a plain conversion would be undefined.
            kind = ir.FunctionType(target, [self._type])
            convert = builder.module.declare_intrinsic(
                "llvm.fptosi.sat", [target, self._type], kind
            )
            return builder.call(convert, [x])
        grows = np.dtype(dtype).itemsize > np.dtype(self._dtype).itemsize
        casts = {"bi": "zext", "bf": "uitofp", "if": "sitofp"}
        casts |= {"ii": "sext", "ff": "fpext"} if grows else {"ii": "trunc", "ff": "fptrunc"}
        return getattr(builder, casts[kinds])(x, target)

    def fold(self, reduction: str, total: ir.Value, x: ir.Value) -> ir.Value:
        """One step of a reduction, in a form that may be split over vector lanes."""
        if self._kind != "f":
            return self(FOLDS[reduction], total, x)
        if reduction == "sum":
            return self._builder.fadd(total, x, flags=("reassoc", "contract"))
        return self._intrinsic(FOLDS[reduction], total, x, fastmath=("nsz",))  # These keep NaN.

    def _intrinsic(self, name: str, *args: ir.Value, **flags: object) -> ir.Value:
        kind = ir.FunctionType(self._type, [self._type] * len(args))
        function = self._builder.module.declare_intrinsic(f"llvm.{name}", [self._type], kind)
        return self._builder.call(function, args, **flags)

    def _from_libm(self, name: str, *args: ir.Value) -> ir.Value:
        if name in _INTRINSICS:
            return self._intrinsic(name, *args)
        name += "f" if self._dtype == "float32" else ""
        module, kind = self._builder.module, ir.FunctionType(self._type, [self._type] * len(args))
        return self._builder.call(module.globals.get(name) or ir.Function(module, kind, name), args)

    def _sigmoid(self, x: ir.Value) -> ir.Value:
        return self._reciprocal(self("add", self._type(1), self("exp", self("neg", x))))

    def _switch(self, condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        return self._builder.select(condition, if_true, if_false)

    def _is_negative(self, x: ir.Value) -> ir.Value:
        return self("lt", x, self._type(0))

    def _isnan(self, x: ir.Value) -> ir.Value:
        return self("neq", x, x)

    def _isinf(self, x: ir.Value) -> ir.Value:
        return self("eq", self._abs(x), self._type(math.inf)) if self._kind == "f" else BIT(0)

    def _abs(self, x: ir.Value) -> ir.Value:
        if self._kind == "f":
            return self._intrinsic("fabs", x)
        return self._switch(self._is_negative(x), self("neg", x), x)

    def _sign(self, x: ir.Value) -> ir.Value:
        positive = self._switch(self("gt", x, self._type(0)), self._type(1), x)
        return self._switch(self._is_negative(x), self._type(-1), positive)

    def _sqr(self, x: ir.Value) -> ir.Value:
        return self("mul", x, x)

    def _reciprocal(self, x: ir.Value) -> ir.Value:
        return self("true_div", self._type(1), x)

    def _maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._switch(self._builder.or_(self("gt", a, b), self._isnan(a)), a, b)

    def _minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._switch(self._builder.or_(self("lt", a, b), self._isnan(a)), a, b)

    def _clip(self, x: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
        return self._switch(self("lt", x, low), low, self._switch(self("gt", x, high), high, x))

    def _mod(self, a: ir.Value, b: ir.Value) -> ir.Value:
        builder = self._builder
        rest = builder.frem(a, b) if self._kind == "f" else builder.srem(a, self._divisor(b))
        other_sign = builder.xor(self._is_negative(rest), self._is_negative(b))
        wrong = builder.and_(self("neq", rest, self._type(0)), other_sign)
        return self._switch(wrong, self("add", rest, b), rest)

    def _int_div(self, a: ir.Value, b: ir.Value) -> ir.Value:
        whole, by_zero = self("sub", a, self._mod(a, b)), self("eq", b, self._type(0))
        if self._kind == "f":
            quotient = self._intrinsic("rint", self("true_div", whole, b))
            return self._switch(by_zero, self("true_div", a, b), quotient)
        quotient = self._builder.sdiv(whole, self._divisor(b))
        return self._switch(self("eq", self._divisor(b), b), quotient, self("mul", a, b))

    def _divisor(self, b: ir.Value) -> ir.Value:
        """1 in place of 0 and -1, by which the processor may refuse to divide."""
        unsafe = self._builder.or_(self("eq", b, self._type(0)), self("eq", b, self._type(-1)))
        return self._switch(unsafe, self._type(1), b)
