"""The options' model as command-line flags, spelt in every way that torchrun accepts."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
import pydantic

from muster.errors import BadInput
from muster.spec.options import JobOptions, TorchrunOptions, flag
from muster_proto.util.yaml_file import explain

F = TypeVar("F", bound=Callable[..., Any])
Options = TypeVar("Options", bound=JobOptions)

# In the context's meta: the command line as it was typed.
ARGUMENTS = "muster.arguments"

_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}
_VARIABLES = {name: f"PET_{name.upper()}" for name in TorchrunOptions.model_fields}
# torchrun takes any unique beginning of its options, such as --nproc.
_ABBREVIATIONS = sorted(flag(name)[2:] for name in TorchrunOptions.model_fields)


class JobCommand(click.Command):
    """Everything after SCRIPT is the script's."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {name.lstrip("-") for option in self.get_params(ctx) for name in option.opts}

        def spell(name: str) -> str:
            name = name.replace("_", "-")
            longer = [option for option in _ABBREVIATIONS if option.startswith(name)]
            return longer[0] if name not in known and len(longer) == 1 and len(name) > 1 else name

        ctx.token_normalize_func, ctx.meta[ARGUMENTS] = spell, list(args)
        return super().parse_args(ctx, args)


def job_flags(model: type[JobOptions], only: Sequence[str] = ()) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        fields = {name: model.model_fields[name] for name in only or model.model_fields}
        for name in sorted(fields, key=lambda name: name in _VARIABLES)[::-1]:
            field = fields[name]
            kind: dict[str, Any] = (
                {"is_flag": True} if field.annotation is bool else {"metavar": field.title}
            )
            command = click.option(
                flag(name),
                *([_SHORT[name]] if name in _SHORT else []),
                name,
                multiple=isinstance(field.default, list | dict),
                help=field.description,
                hidden=not field.description,
                **kind,
            )(command)
        return command

    return decorate


def given_in(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in flags.items() if v is not None and v is not False and v != ()}


def options_from(model: type[Options], flags: dict[str, Any]) -> Options:
    given = given_in(flags)
    inherited = {name: os.environ[v] for name, v in _VARIABLES.items() if os.environ.get(v)}
    try:
        return model.model_validate(inherited | given)
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        problem = explain(error, model)
        if error["loc"]:
            name = str(error["loc"][0])
            problem = f"{flag(name) if name in given else _VARIABLES.get(name, name)}: {problem}"
        raise BadInput(problem) from invalid
