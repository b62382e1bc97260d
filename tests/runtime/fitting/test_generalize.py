from acdc.runtime.fitting.generalize import explanations


def explained(failing, passing):
    sides = ({frozenset(one.split()) for one in side} for side in (failing, passing))
    return {" ".join(sorted(traits)) for traits in explanations(*sides)}


def test_a_rank_is_blamed_together_with_the_mode_that_its_failures_share():
    failing = ["mode mode=reflect rank=2 axis=0", "mode mode=reflect rank=2 axis=1"]
    passing = ["mode mode=reflect rank=4 axis=0", "rank=4 axis=1"]
    assert explained(failing, passing) == {"mode=reflect rank=2"}


def test_failures_that_a_type_explains_still_count_for_another_cause():
    failing = ["computed=max rank=3", "computed=max rank=3 int32", "rank=3 int32"]
    assert explained(failing, ["rank=3"]) == {"int32", "computed=max"}


def test_an_unusual_form_that_is_right_only_at_times_is_ruled_out():
    assert explained(["backwards rank=3"], ["backwards several-axes rank=3"]) == {"backwards"}
