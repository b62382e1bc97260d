"""Gradients of RNN, GRU and LSTM.

The forward op stays. Its output holds every step's state, so the gates of all steps come back
from two large products. What a step does to the gradient of its state is then linear, with
slopes that are known beforehand, and only that runs in a Loop.
"""

from acdc.passes.gradients.rules.recurrent import layers  # noqa: F401  (it registers the rules)
