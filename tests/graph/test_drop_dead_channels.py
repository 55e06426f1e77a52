"""`drop_dead_channels` together with the rewrites before it."""

from tests.support.graphs import Graph


def test_it_sees_through_a_spelled_out_swish():
    g = Graph()
    x = g.conv(g.input(1, 3, 6, 5), 40, 3, 1, 1)
    filters = g.weight(4, 40, 1, 1)
    filters[:, 3:33] = 0
    y = g.op("Conv", g.op("Mul", x, g.op("Sigmoid", x)), filters)
    g.check(y)
    made = [decision.rule for decision in g.session(y).decisions if not decision.reason]
    assert made == ["detect_activation", "drop_dead_channels", "fuse_epilogues"]
