"""Random effectful programs, each as ONNX text and as Python that does the same, line by line.

Every value is a float[2] that holds small whole numbers, so results compare exactly.
"""

import random
from dataclasses import dataclass, field
from itertools import count

import kit
import numpy as np
from effect_ops import World

CUSTOM = "ai.onnx.contrib"
VARIABLES = {"u": [1, 2], "v": [3, 4], "w": [5, 6]}
CONSTANTS = """
    float[2] u = {1, 2}, float[2] v = {3, 4}, float[2] w = {5, 6}, float[2] seven = {7, 7},
    int64 h1 = {1}, int64 h2 = {2}"""


@dataclass
class Scope:
    """The names in reach. In the Python, a variable is a list that holds its one value."""

    values: list
    variables: list
    handles: list
    depth: int = 0
    text: list = field(default_factory=list)
    code: list = field(default_factory=list)

    def inner(self, *values):
        return Scope([*self.values, *values], [*self.variables], [*self.handles], self.depth + 1)

    def emit(self, text, *code):
        self.text.append(text)
        self.code.extend(code)

    def indented(self, *last):
        return [f"    {line}" for line in (*self.code, *last)]


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.fresh = (f"t{index}" for index in count())
        self.functions, self.definitions = [], []
        main = Scope(["x", "seven"], list(VARIABLES), ["h1", "h2"])
        self.fill(main, self.random.randint(6, 16))
        total = self.total(main)
        self.text = (
            f"main (float[2] x) => (float[2] {total}) <{CONSTANTS}> {{ {self.lines(main)} }}"
            + "".join(self.functions)
        )
        step = ["def step(x):", *main.indented(f"return {total}")]
        self.code = "\n".join([*self.definitions, *step])

    def proto(self):
        return kit.parse(self.text)

    def reference(self, inputs):
        """The outputs of some steps, the variables after them, and the world that they leave."""
        world = World()
        variables = {name: [kit.floats(*value)] for name, value in VARIABLES.items()}
        scope = {"np": np, "world": world, "seven": kit.floats(7, 7), "h1": 1, "h2": 2}
        scope |= variables
        exec(self.code, scope)
        results = [scope["step"](x).tolist() for x in inputs]
        return results, {name: cell[0].tolist() for name, cell in variables.items()}, world

    def lines(self, scope):
        return "\n".join(scope.text)

    def fill(self, scope, length):
        simple = [self.put, self.put, self.get, self.get, self.at_handle, self.log, self.mystery]
        simple += [self.read, self.write, self.write, self.scatter, self.alias, self.check]
        simple += [self.arithmetic, self.measure, self.view]
        nested = [self.branch, self.loop, self.scan, self.call] if scope.depth < 3 else []
        for _ in range(length):
            chosen = nested if nested and self.random.random() < 0.2 else simple
            self.random.choice(chosen)(scope)

    def operand(self, scope):
        """A value, or a variable that the op reads as it runs."""
        if self.random.random() < 0.2:
            name = self.random.choice(scope.variables)
            return name, f"{name}[0]"
        name = self.random.choice(scope.values)
        return name, name

    def define(self, scope, text, code, *before):
        name = next(self.fresh)
        scope.emit(f"{name} = {text}", *before, f"{name} = {code}")
        scope.values.append(name)
        return name

    def constant(self, scope, literal):
        name = next(self.fresh)
        scope.emit(f"{name} = Constant<value = {literal}>()")
        return name

    def total(self, scope):
        terms = self.random.sample(scope.values, (len(scope.values) + 1) // 2)
        modulus, name = self.constant(scope, "float {97}"), next(self.fresh)
        scope.emit(f"{name} = Sum({', '.join(terms)})")
        return self.define(
            scope, f"Mod<fmod = 1>({name}, {modulus})", f"np.fmod({' + '.join(terms)}, 97)"
        )

    def arithmetic(self, scope):
        (a, left), (b, right) = self.operand(scope), self.operand(scope)
        self.define(scope, f"Max({a}, {b})", f"np.maximum({left}, {right})")

    def view(self, scope):
        """onnxruntime fuses a Reshape with what looks like another."""
        (x, code), shape = self.operand(scope), self.constant(scope, "int64[1] {-1}")
        self.define(scope, f"Reshape({x}, {shape})", code)

    def measure(self, scope):
        """Uses only a value's shape, which lets onnxruntime delete what computes it."""
        shape = next(self.fresh)
        scope.emit(
            f"{shape} = Shape({scope.values.pop() if len(scope.values) > 2 else scope.values[0]})"
        )
        self.define(scope, f"ConstantOfShape({shape})", "np.zeros(2, np.float32)")

    def put(self, scope):
        resource, (x, code) = self.random.choice("ab"), self.operand(scope)
        where, effect = f'<resource = "{resource}">', f"world.put({resource!r}, {code})"
        match self.random.randrange(4):
            case 0:
                scope.emit(f"= {CUSTOM}.Store{where}({x})", effect)
            case 1:
                self.define(
                    scope, f"{CUSTOM}.Tick{where}()", "seven", f"world.put({resource!r}, 7)"
                )
            case _:
                self.define(scope, f"{CUSTOM}.Put{where}({x})", code, effect)

    def get(self, scope):
        resource = self.random.choice("ab")
        text = f'{CUSTOM}.Get<resource = "{resource}">()'
        self.define(scope, text, f"np.full(2, world.get({resource!r}), np.float32)")

    def at_handle(self, scope):
        handle, (x, code) = self.random.choice(scope.handles), self.operand(scope)
        if self.random.random() < 0.5:
            self.define(
                scope, f"{CUSTOM}.PutAt({handle}, {x})", code, f"world.put({handle}, {code})"
            )
        else:
            self.define(
                scope, f"{CUSTOM}.GetAt({handle})", f"np.full(2, world.get({handle}), np.float32)"
            )

    def log(self, scope):
        x, code = self.operand(scope)
        self.define(scope, f"{CUSTOM}.Log({x})", code, f"world.log.append({code}.tolist())")

    def mystery(self, scope):
        x, code = self.operand(scope)
        self.define(scope, f"{CUSTOM}.Mystery({x})", code, f"world.shuffle({code})")

    def check(self, scope):
        x, holds = self.operand(scope)[0], next(self.fresh)
        scope.emit(f"{holds} = Equal({x}, {x})\n= acdc.Assert({holds})")

    def read(self, scope):
        variable = self.random.choice(scope.variables)
        self.define(scope, f"acdc.Read({variable})", f"{variable}[0]")

    def bounded(self, scope):
        (x, code), modulus = self.operand(scope), self.constant(scope, "float {13}")
        return self.define(scope, f"Mod<fmod = 1>({x}, {modulus})", f"np.fmod({code}, 13)")

    def write(self, scope):
        variable = self.random.choice(scope.variables)
        op, sign = self.random.choice([("Assign", ""), ("AssignAdd", "+"), ("AssignSub", "-")])
        x, code = [self.bounded(scope)] * 2 if sign else self.operand(scope)
        effect = f"{variable}[0] = {f'{variable}[0] {sign} ' if sign else ''}{code}"
        if self.random.random() < 0.5:
            scope.emit(f"= acdc.{op}({variable}, {x})", effect)
        else:
            self.define(scope, f"acdc.{op}({variable}, {x})", f"{variable}[0]", effect)

    def scatter(self, scope):
        variable, x = self.random.choice(scope.variables), self.bounded(scope)
        if self.random.random() < 0.5:
            rows = self.constant(scope, "int64[2] {1, -2}")
            scope.emit(
                f"= acdc.ScatterUpdate({variable}, {rows}, {x})", f"{variable}[0] = {x}[::-1]"
            )
        else:
            rows = self.constant(scope, "int64[2] {1, -1}")
            added = f"{variable}[0] = {variable}[0] + np.float32([0, {x}.sum()])"
            scope.emit(f"= acdc.ScatterAdd({variable}, {rows}, {x})", added)

    def alias(self, scope):
        names = self.random.choice([scope.variables, scope.handles])
        source, name = self.random.choice(names), next(self.fresh)
        scope.emit(f"{name} = Identity({source})", f"{name} = {source}")
        names.append(name)

    def body(self, scope, *values):
        inner = scope.inner(*values)
        self.fill(inner, self.random.randint(0, 4))
        return inner, self.total(inner)

    def branch(self, scope):
        if self.random.random() < 0.4:  # onnxruntime inlines an If on a constant
            taken = self.random.random() < 0.5
            condition, test = self.constant(scope, f"bool {{{int(taken)}}}"), str(taken)
        else:
            (x, code), top, condition = self.operand(scope), next(self.fresh), next(self.fresh)
            limit, test = self.constant(scope, "float {8}"), f"{code}.max() > 8"
            scope.emit(
                f"{top} = ReduceMax<keepdims = 0>({x})\n{condition} = Greater({top}, {limit})"
            )
        (yes, a), (no, b), name = self.body(scope), self.body(scope), next(self.fresh)
        scope.emit(
            f"{name} = If({condition}) <"
            f"then_branch = yes () => (float[2] {a}) {{ {self.lines(yes)} }}, "
            f"else_branch = no () => (float[2] {b}) {{ {self.lines(no)} }}>",
            *(
                f"if {test}:",
                *yes.indented(f"{name} = {a}"),
                "else:",
                *no.indented(f"{name} = {b}"),
            ),
        )
        scope.values.append(name)

    def loop(self, scope):
        trips, (x, code) = self.random.randint(0, 3), self.operand(scope)
        name, rows, index, go, still, carried = (next(self.fresh) for _ in range(6))
        limit, (body, result) = (
            self.constant(scope, f"int64 {{{trips}}}"),
            self.body(scope, carried),
        )
        scope.emit(
            f'{name}, {rows} = Loop({limit}, "", {x}) <body = each (int64 {index}, bool {go}, '
            f"float[2] {carried}) => (bool {still}, float[2] {result}, float[2] {rows}_row) {{ "
            f"{still} = Identity({go})\n{self.lines(body)}\n{rows}_row = Neg({result}) }}>",
            *(f"{carried} = {code}", f"for _ in range({trips}):"),
            *(*body.indented(f"{carried} = {result}"), f"{name} = {carried}"),
        )
        scope.values.append(name)

    def scan(self, scope):
        name, carried, row = (next(self.fresh) for _ in range(3))
        (x, code), rows = self.operand(scope), self.constant(scope, "float[2, 2] {1, 2, 3, 4}")
        body, result = self.body(scope, carried, row)
        scope.emit(
            f"{name} = Scan({x}, {rows}) <num_scan_inputs = 1, body = each (float[2] {carried}, "
            f"float[2] {row}) => (float[2] {result}) {{ {self.lines(body)} }}>",
            *(f"{carried} = {code}", f"for {row} in np.float32([[1, 2], [3, 4]]):"),
            *(*body.indented(f"{carried} = {result}"), f"{name} = {carried}"),
        )
        scope.values.append(name)

    def call(self, scope):
        name, x, variable, handle = (next(self.fresh) for _ in range(4))
        body = Scope([x], [variable], [handle], scope.depth + 1)
        self.fill(body, self.random.randint(1, 4))
        result, signature = self.total(body), f"({x}, {variable}, {handle})"
        self.functions.append(
            kit.function(f"{name} {signature} => ({result}) {{ {self.lines(body)} }}")
        )
        self.definitions += [f"def {name}{signature}:", *body.indented(f"return {result}")]
        for _ in range(self.random.randint(1, 2)):
            arguments = ", ".join(
                map(self.random.choice, (scope.values, scope.variables, scope.handles))
            )
            self.define(scope, f"local.{name}({arguments})", f"{name}({arguments})")
