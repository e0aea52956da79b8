import types

from stepkeeper.checkpoint import contents_of, walk


def paths(root, **options):
    return [path for path, _ in walk(root, contents_of, **options)]


def test_it_goes_depth_first_in_order_or_the_nearest_first():
    root = {"a": [{}, 1, "text"], "b": types.SimpleNamespace(c=[])}
    assert paths(root) == [(), ("a",), ("a", 0), ("b",), ("b", "c")]
    assert paths(root, breadth_first=True) == [(), ("a",), ("b",), ("a", 0), ("b", "c")]


def test_each_object_comes_once_even_in_a_cycle():
    shared = []
    root = {"first": shared, "second": shared}
    shared.append(root)
    assert paths(root) == [(), ("first",)]


def test_depth_is_no_limit():
    root = []
    for _ in range(3000):
        root = [root]
    assert sum(1 for _ in walk(root, contents_of)) == 3001
