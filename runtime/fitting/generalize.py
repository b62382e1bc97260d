"""Finds the traits that tell the nodes which failed from those that did not."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import combinations

from acdc.passes.config.forms import OF_INPUTS, WORDS
from acdc.passes.config.values import TYPES

Traits = frozenset[str]

_COMMON = ("float", "opset=")
"""The traits that most nodes have, and that so explain little."""
_UNUSUAL = frozenset(WORDS) - {"broadcast", "centered", "negative-axis", "several-axes"}


def weakness(trait: str) -> int:
    """How unlikely a trait is as a cause: a type is likelier than a rank or an axis."""
    if trait == _COMMON[0] or trait.startswith(_COMMON[1]):
        return 5
    if trait in TYPES or trait in WORDS or trait.startswith(("to=", "scalar=", "outputs=")):
        return 1
    name, _, value = trait.partition("=")
    if value.isalpha() and name not in OF_INPUTS:  # a mode
        return 1
    return 3 if value else 2


def distinctions(failing: Traits, passing: Collection[Traits]) -> Iterator[Traits]:
    """The sets of one or two traits that no passing node has, the likeliest causes first."""
    subsets = (frozenset(some) for size in (1, 2) for some in combinations(failing, size))
    apart = (subset for subset in subsets if not any(subset <= traits for traits in passing))
    return iter(sorted(apart, key=_order))


def explanations(failing: Collection[Traits], passing: Collection[Traits]) -> list[Traits]:
    """Few sets of traits that cover the failures. A weak trait needs several to be blamed."""
    left = {one for one in failing if not any(one <= other for other in passing)}
    # Nothing sets the others apart. What is unusual in them is right only at times, and so goes.
    found = sorted(
        {one & _UNUSUAL for one in failing if one not in left} - {frozenset()}, key=_order
    )
    left = {one for one in left if not any(some <= one for some in found)}
    support = Counter(subset for traits in left for subset in distinctions(traits, passing))
    while left:
        counts = Counter(subset for traits in left for subset in distinctions(traits, passing))
        trusted = [subset for subset in counts if support[subset] >= _order(subset)[0] - 1]
        best = min(trusted, key=lambda s: (_order(s)[0] > 2, -counts[s], _order(s)), default=None)
        if best and all(trait.startswith("rank=") for trait in best):
            best |= _modes(frozenset.intersection(*(traits for traits in left if best <= traits)))
        found.append(best or _particular(min(left, key=sorted), passing))
        left = {traits for traits in left if not found[-1] <= traits}
    return found


def _modes(traits: Traits) -> Traits:
    """The traits that name a mode or an unusual setting, since a rank alone is seldom a cause."""
    named = (one for one in traits if "=" in one and one.partition("=")[0] in traits)
    return frozenset(one for one in named if weakness(one) == 1) | traits & _UNUSUAL


def _particular(failing: Traits, passing: Collection[Traits]) -> Traits:
    """All that is unusual about one failure, and as much more as sets it apart."""
    unusual = frozenset(trait for trait in failing if weakness(trait) <= 2)
    ranked = unusual | {trait for trait in failing if trait.startswith("rank=")}
    choices = (unusual, *(ranked | more for more in distinctions(failing, passing)), failing)
    return next(one for one in choices if one and not any(one <= other for other in passing))


def _order(traits: Traits) -> tuple[int, list[str]]:
    return sum(map(weakness, traits)), sorted(traits)
