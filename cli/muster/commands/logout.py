import os

import click

from muster import places
from muster.console.output import say
from muster.errors import BadInput


@click.command()
def logout() -> None:
    """Forget your saved token. It stays valid until an administrator revokes it."""
    path = places.token_file()
    try:
        path.unlink()
    except FileNotFoundError:
        say("no token was saved")
    except OSError as error:
        raise BadInput(f"cannot delete {path}: {error.strerror}") from error
    else:
        say("logged out")
    if os.environ.get("MUSTER_TOKEN"):
        say("MUSTER_TOKEN is set, and is used until you unset it")
