"""RNN, GRU and LSTM as a Loop over their cells. Their gradients use the same formulas."""

from acdc.passes.decompositions.rules.recurrent import layers  # noqa: F401  (it registers them)
