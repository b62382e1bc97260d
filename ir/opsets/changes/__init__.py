"""What changed in the standard's ops, by op family. The entries for a change stand together."""

from acdc.ir.opsets.changes import arithmetic, indexing, layers, layout, reductions, sampling  # noqa: F401  (they register themselves)
