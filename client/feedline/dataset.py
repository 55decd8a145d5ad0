"""The Dataset class, which combines all builder methods."""

from typing import NoReturn

from feedline._builder.caching import CachingMethods
from feedline._builder.chat import ChatMethods
from feedline._builder.language import LanguageMethods
from feedline._builder.lookups import LookupMethods
from feedline._builder.media import MediaMethods
from feedline._builder.ordering import OrderingMethods
from feedline._builder.plugins import PluginMethods
from feedline._builder.records import RecordMethods
from feedline._builder.tabular import TabularMethods
from feedline._builder.transforms import TransformMethods
from feedline._builder.vision import VisionMethods


class Dataset(
    OrderingMethods,
    TransformMethods,
    RecordMethods,
    LookupMethods,
    LanguageMethods,
    ChatMethods,
    VisionMethods,
    MediaMethods,
    TabularMethods,
    PluginMethods,
    CachingMethods,
):
    """An immutable description of a pipeline. Every method returns a new Dataset.

    A method raises `InvalidArgumentError` for an argument of the wrong type. The server validates the rest, such as
    column names and paths, in `Client.create`.
    """

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a Dataset only describes data, which a server produces: call client.create(name, ds), and iterate over "
            "client.stream(name). feedline_server.embedded() returns a client with a private server"
        )
