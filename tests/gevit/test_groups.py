import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gevit import Group

groups = st.builds(lambda kind, n: Group(f"{kind}{n}"), st.sampled_from("CD"), st.integers(1, 20))


@given(groups)
def test_tables_follow_the_matrices(group):
    h = group.matrices().inverse()
    assert torch.allclose(h[group.products()], h[:, None] @ h)
    assert torch.allclose(h[group.inverses()], h.inverse())
    v, g, m = h[:, None, None], h[:, None], h
    assert torch.allclose(h[group.relative_elements()], v.inverse() @ g @ m.inverse() @ g)


@given(groups)
def test_transforms_compose_as_the_group_does(group):
    features = torch.randn(len(group), 3, 4)
    for a in group.grid_elements():
        for b in group.grid_elements():
            twice = group.transform_features(group.transform_features(features, b), a)
            assert torch.equal(
                twice, group.transform_features(features, int(group.products()[a, b]))
            )


def test_quarter_turns_reuse_the_same_coordinates():
    rows, columns = Group("D4").window_coordinates(5)
    assert rows.unique().tolist() == columns.unique().tolist() == [-1, -0.5, 0, 0.5, 1]


def test_names():
    assert Group(" d4") == Group(Group("D4")) != Group("C8")
    assert (str(Group("c12")), len(Group("D6")), Group("D6").grid_elements()) == (
        "C12",
        12,
        [0, 3, 6, 9],
    )


@pytest.mark.parametrize("name", ["C0", "SO2", "", "C-4", "4", "C4.5"])
def test_unknown_names_are_refused(name):
    with pytest.raises(ValueError, match="unknown group"):
        Group(name)


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="past the limit of 128"):
        Group("D1000000")
    with pytest.raises(TypeError, match="group must be a name"):
        Group(4)
    with pytest.raises(ValueError, match="not a quarter turn"):
        Group("C8").transform(torch.zeros(3, 3), 1)
