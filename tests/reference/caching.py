import feedline as fl
from reference.graphs import Graph, NotApplicableError, operator


@operator("cache")
def _(generator, graph):
    if graph.is_infinite:
        raise NotApplicableError
    try:
        generator.describe(cached := Graph(graph.ds.cache(), graph.rows))
    except fl.InvalidArgumentError as error:
        if "reads Bigtable" in str(error):
            raise NotApplicableError from None
        if "differs in each epoch" not in str(error):
            raise
        return Graph(graph.ds.cache(freeze=True), lambda epoch: graph.rows(0))
    return cached
