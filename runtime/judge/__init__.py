"""The one judge of whether a model computes what another does.

A `Reference` gives the right outputs. `cases` chooses the inputs on which to ask it, and each
`Case` says whether an output agrees with it, as closely as a `Precision` allows.
"""
