import feedline as fl


def test_zip_and_unbatch_are_indexed_where_possible(local):
    def get_traits(dataset):
        info = local.describe(dataset)
        return info.cardinality, info.indexed

    other = fl.range(5).rename({"value": "other"})
    assert get_traits(fl.zip(fl.range(9), other)) == (5, True)
    assert get_traits(fl.zip(fl.range(9), other.repeat())) == (9, True)
    assert get_traits(fl.zip(fl.range(9).repeat(), other.repeat())) == (fl.INFINITE, True)
    assert get_traits(fl.zip(fl.range(9), other.unique())) == (fl.UNKNOWN, False)
    assert get_traits(fl.range(9).batch(2, drop_remainder=True).unbatch()) == (8, True)
    assert get_traits(fl.range(9).batch(2).unbatch()) == (fl.UNKNOWN, False)
    huge = fl.range(10**15).batch(1000, drop_remainder=True).unbatch()
    assert next(local.stream(local.describe(huge).name, start=10**14 + 7))["value"] == 10**14 + 7


def test_unbatch_repeats_unsplit_columns(local, write_table):
    dataset = write_table(user=["a", "b", "c"], items=[[1, 2], [], [3]], stars=[[5.0, 4.0], [], [1.0]])
    assert [tuple(row.values()) for row in local.read(dataset.unbatch("items", "stars"))] == [
        ("a", 1, 5),
        ("a", 2, 4),
        ("c", 3, 1),
    ]
