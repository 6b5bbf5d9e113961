"""Compiles the driver's Python to native code. Numba takes ten times as long, on each first use.

Every value is a 64-bit integer, or a `Pointee` at one. Never divide a negative one. A function may
assign, branch, loop over a `range`, and call a `Primitive` or another function like itself.
"""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from optrules.cpu.machine_code import address_of
from optrules.cpu.operations import WORD

_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "sdiv",
    ast.Mod: "srem",
    ast.BitAnd: "and_",
    ast.LShift: "shl",
}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.Gt: ">", ast.GtE: ">="}
_numbers = count()


class Pointee(NamedTuple):
    """A record of int64 fields if `dtype` is structured, and otherwise an array of integers."""

    address: ir.Value
    dtype: np.dtype


@dataclass(frozen=True)
class Primitive:
    """`emit` takes an instruction builder and the arguments' values."""

    emit: Callable[..., ir.Value | Pointee]

    def __call__(self, *args: object) -> Any:
        raise TypeError("Only native code can call this.")


def compiled(function: Callable[..., int | None]) -> int:
    """The address of a C function that takes and returns int64s."""
    module = ir.Module(f"optrules_native_{next(_numbers)}")
    entry = _translated(function, module)
    entry.linkage = ""
    return address_of(entry, effort=1)


def _translated(function: Any, module: ir.Module) -> ir.Function:
    name = f"{module.name}.{function.__name__}"
    if name not in module.globals:
        (tree,) = ast.parse(inspect.getsource(function)).body
        _Translator(function, module, name).visit(tree)
    return module.globals[name]


class _Translator(ast.NodeVisitor):
    def __init__(self, function: FunctionType, module: ir.Module, name: str) -> None:
        kind = ir.FunctionType(WORD, [WORD] * function.__code__.co_argcount)
        self._function, self._globals = ir.Function(module, kind, name), function.__globals__
        self._function.linkage = "internal"
        self._build = ir.IRBuilder(self._function.append_basic_block())
        self._locals = {x: self._build.alloca(WORD) for x in function.__code__.co_varnames}
        self._dtypes: dict[str, np.dtype] = {}  # Of the locals that hold a `Pointee`.

    def generic_visit(self, node: ast.AST) -> None:
        raise SyntaxError(f"Native code cannot hold {ast.unparse(node)}.")

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        for argument, value in zip(node.args.args, self._function.args, strict=True):
            self._build.store(value, self._locals[argument.arg])
        self._run(node.body[1:] if ast.get_docstring(node) else node.body)
        if not self._build.block.is_terminated:
            self._build.ret(WORD(0))

    def visit_Return(self, node: ast.Return) -> None:
        self._build.ret(self.visit(node.value) if node.value else WORD(0))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        targets, values = (getattr(x, "elts", [x]) for x in (*node.targets, node.value))
        for target, value in zip(targets, list(map(self.visit, values)), strict=True):
            self._assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_If(self, node: ast.If) -> None:
        with self._build.if_else(self._test(node.test)) as branches:
            for branch, statements in zip(branches, (node.body, node.orelse), strict=True):
                with branch:
                    self._run(statements)

    def visit_While(self, node: ast.While) -> None:
        build, start = self._build, self._function.append_basic_block()
        build.branch(start)
        build.position_at_end(start)
        with build.if_then(self._test(node.test)):
            self._run(node.body)
            build.branch(start)

    def visit_For(self, node: Any) -> None:
        args = node.iter.args
        first, stop, step = (_ZERO, *args, _ONE) if len(args) == 1 else (*args, _ONE)[:3]
        self._assign(node.target, self.visit(first))
        body = [*node.body, ast.AugAssign(node.target, ast.Add(), step)]
        self.visit(ast.While(ast.Compare(node.target, [ast.Lt()], [stop]), body, []))

    def visit_Constant(self, node: ast.Constant) -> ir.Value:
        return _word(node.value)

    def visit_Name(self, node: ast.Name) -> object:
        if node.id not in self._locals:
            return _word(self._globals[node.id])
        value = self._build.load(self._locals[node.id])
        return Pointee(value, self._dtypes[node.id]) if node.id in self._dtypes else value

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ir.Value:
        return self._build.sext(self._build.load(self._place(node)), WORD)

    visit_Subscript = visit_Attribute

    def visit_BinOp(self, node: ast.BinOp) -> ir.Value:
        operation = getattr(self._build, _ARITHMETIC[type(node.op)])
        return operation(self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ir.Value:
        if isinstance(node.op, ast.Not):
            return self.visit(ast.Compare(node.operand, [ast.Eq()], [_ZERO]))
        operation = {ast.USub: self._build.neg, ast.Invert: self._build.not_}[type(node.op)]
        return operation(self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ir.Value:
        (symbol,), values = node.ops, map(self.visit, [node.left, *node.comparators])
        return self._build.zext(self._build.icmp_signed(_COMPARISONS[type(symbol)], *values), WORD)

    def visit_BoolOp(self, node: ast.BoolOp) -> ir.Value:
        first, *others = node.values
        rest = ast.BoolOp(node.op, others) if len(others) > 1 else others[0]
        outcomes = (rest, _ZERO) if isinstance(node.op, ast.And) else (_ONE, rest)
        return self.visit(ast.IfExp(first, *outcomes))

    def visit_IfExp(self, node: ast.IfExp) -> ir.Value:
        incoming = []
        with self._build.if_else(self._test(node.test)) as branches:
            for branch, value in zip(branches, (node.body, node.orelse), strict=True):
                with branch:
                    incoming.append((self.visit(value), self._build.block))
        result = self._build.phi(WORD)
        for each in incoming:
            result.add_incoming(*each)
        return result

    def visit_Call(self, node: ast.Call) -> ir.Value | Pointee:
        function, args = eval(ast.unparse(node.func), self._globals), map(self.visit, node.args)
        if isinstance(function, Primitive):
            return function.emit(self._build, *args)
        return self._build.call(_translated(function, self._function.module), list(args))

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def _test(self, node: ast.expr) -> ir.Value:
        return self._build.icmp_signed("!=", self.visit(node), WORD(0))

    def _assign(self, target: ast.expr, value: ir.Value | Pointee) -> None:
        if isinstance(value, Pointee):
            value, self._dtypes[ast.unparse(target)] = value
        place = self._place(target)
        self._build.store(self._build.trunc(value, place.type.pointee), place)

    def _place(self, node: Any) -> ir.Value:
        if isinstance(node, ast.Name):
            return self._locals[node.id]
        address, dtype = self.visit(node.value)
        if isinstance(node, ast.Attribute):
            item, index = WORD, WORD(dtype.names.index(node.attr))
        else:
            item, index = ir.IntType(8 * dtype.itemsize), self.visit(node.slice)
        return self._build.gep(self._build.inttoptr(address, item.as_pointer()), [index])


_ZERO, _ONE = ast.Constant(0), ast.Constant(1)


def _word(value: object) -> object:
    return WORD(int(value)) if isinstance(value, int) else value
