"""feedline reload"""

from feedline import Client
from feedline_server.cli.options import JsonOption, with_client
from feedline_server.cli.output import print_json, print_table


@with_client
def reload(client: Client, as_json: JsonOption = False) -> None:
    """Import the server's plugins again. Existing datasets keep the functions that they were created with."""
    versions = client.reload_plugins()
    if as_json:
        print_json(versions)
    else:
        print_table(("FUNCTION", "VERSION"), versions.items())
