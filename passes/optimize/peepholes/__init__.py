"""Local rewrites that leave fewer or cheaper nodes. Each is exact, up to rounding."""

from acdc.passes.config.options import Options
from acdc.passes.optimize.patterns import Pattern
from acdc.passes.optimize.peepholes import idle, layers, layout, sequences  # noqa: F401  (they register)
from acdc.passes.optimize.peepholes.table import FOR_FINITE_VALUES, PEEPHOLES


def chosen(options: Options) -> list[Pattern]:
    return PEEPHOLES + FOR_FINITE_VALUES * options.assume_finite
