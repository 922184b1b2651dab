import importlib

import pytest

from muster.main import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_no_argument_takes_the_place_of_an_option(name):
    """Click would keep one of the two values, and warn each time that the command is used."""
    command = getattr(importlib.import_module(f"muster.commands.{name}"), name)
    names = [parameter.name for parameter in command.params]
    assert sorted(names) == sorted(set(names))
