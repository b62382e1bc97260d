"""What changed in the standard's ops, by op family. A change's ways stand together."""

from acdc.ir.opsets.changes import arithmetic, indexing, layers, layout, reductions, sampling  # noqa: F401  (they register themselves)
