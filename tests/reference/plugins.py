from reference.graphs import Graph, operator
from reference.randomness import derive_key, generate_random_word


@operator("apply")
def _(generator, graph):
    name, seed = generator.random.choice(["draw_row", "draw_block"]), generator.random.randrange(3)

    def rows(epoch):
        key = derive_key("apply " + name, seed, epoch)
        return (
            {**row, "drawn": (generate_random_word(index, key) >> 1) % 5} for index, row in enumerate(graph.rows(epoch))
        )

    return Graph(graph.ds.apply(name, {"below": 5}, seed=seed), rows, graph.is_infinite)
