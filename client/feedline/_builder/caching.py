"""The cache operator."""

from typing import Self

from feedline._builder.graph import Graph


class CachingMethods(Graph):
    def cache(self, *, freeze: bool = False) -> Self:
        """Computes the elements once, in the background, and serves them from the server's cache store.

        The elements and their order are unchanged, and the output is indexed. The input must be finite.

        Args:
            freeze: Accepts an input that depends on the epoch, such as a shuffle or a random crop, and returns its
                epoch 0 in every epoch. By default such an input is an error.
        """
        return self._add_node("cache", freeze=freeze)
