"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from feedline import Client
from feedline._transport.connection import DEFAULT_ADDRESS


def create_option(name: str, help: str, is_negatable: bool = False, **typer_options: Any) -> Any:
    """Returns the option --NAME, which can also be set by its FEEDLINE_* environment variable."""
    flag = f"--{name}/--no-{name}" if is_negatable else f"--{name}"
    return typer.Option(flag, help=help, envvar="FEEDLINE_" + name.upper().replace("-", "_"), **typer_options)


DatasetNameArgument = Annotated[str, typer.Argument(help="The dataset's name.")]
JsonOption = Annotated[bool, create_option("json", "Print JSON.")]
EpochOption = Annotated[int, create_option("epoch", "The epoch to read.")]
SecondsOption = Annotated[
    float, create_option("seconds", "The time to read for, after the stream has opened.", min=0.001)
]
VersionOption = Annotated[int | None, create_option("dataset-version", "The dataset's version. Default: the newest.")]


def create_parameter(name: str, value_type: Any, info: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value_type, info]
    )


def set_parameters(command: Any, parameters: Sequence[inspect.Parameter]) -> None:
    """Sets the signature that Typer sees for a function that takes **kwargs."""
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def _create_connection_parameter(name: str, help: str, default: Any = None) -> inspect.Parameter:
    option = create_option(name.replace("_", "-"), help, is_negatable=default is True, rich_help_panel="Connection")
    return create_parameter(name, bool if isinstance(default, bool) else str | None, option, default)


#: Except for `server`, these are fields of Connection.
_CONNECTION_PARAMETERS = [
    _create_connection_parameter("server", "The server's address: HOST:PORT or unix:PATH.", DEFAULT_ADDRESS),
    _create_connection_parameter("token_file", "A file whose first token is sent."),
    _create_connection_parameter(
        "token", "A bearer token. Other users can see command lines, so prefer the variable or --token-file."
    ),
    _create_connection_parameter(
        "tls", "Use TLS with the public certificate authorities. Each --tls-* flag implies it.", False
    ),
    _create_connection_parameter("tls_ca", "A PEM file of certificate authorities to trust instead."),
    _create_connection_parameter("tls_cert", "A PEM client certificate."),
    _create_connection_parameter("tls_key", "The PEM private key of --tls-cert."),
    _create_connection_parameter(
        "tls_server_name", "The name in the server's certificate, if not the host in --server."
    ),
    _create_connection_parameter("insecure", "Allow sending a token to another machine without TLS.", False),
    _create_connection_parameter("shared_memory", "Read through shared memory from a server on this host.", True),
    _create_connection_parameter("bulk", "Read through the server's bulk port instead of gRPC.", True),
]


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the connection flags to `command`, and passes a Client as its first argument."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = {parameter.name: arguments.pop(parameter.name) for parameter in _CONNECTION_PARAMETERS}
        with Client(options.pop("server"), connect_timeout=2, reconnect_timeout=10, **options) as client:
            command(client, **arguments)

    _, *command_parameters = inspect.signature(command).parameters.values()
    set_parameters(run, [*command_parameters, *_CONNECTION_PARAMETERS])
    return run
