"""The public surface of the installed acdc, as data that a later version can be held to."""

import dataclasses
import inspect

import onnx

import acdc
from acdc.cli.main import main

_MODEL = '<ir_version: 10, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'


def parameters(function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return []
    return [[p.name, p.kind.name, default(p)] for p in signature.parameters.values()]


def default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return "a function" if callable(parameter.default) else repr(parameter.default)


def names():
    """Each public name and each of its public members, with its parameters."""
    found = {}
    for name in acdc.__all__:
        found[name] = parameters(thing := getattr(acdc, name))
        for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_") and not hasattr(Exception, member):
                found[f"{name}.{member}"] = parameters(value)
    return found


def flags():
    """Each spelling of each flag, with whether it takes no value, repeats, and is required."""
    return {
        f"{name} {spelling}": [option.is_flag, option.multiple, option.required]
        for name, command in main.commands.items()
        for option in command.params
        for spelling in option.opts
        if spelling.startswith("-")
    }


def report_fields():
    report = acdc.rewrite(onnx.parser.parse_model(_MODEL)).report
    return [field.name for field in dataclasses.fields(report)]


def surface():
    passes = acdc.default_pipeline().names
    return {"names": names(), "flags": flags(), "passes": passes, "report": report_fields()}
