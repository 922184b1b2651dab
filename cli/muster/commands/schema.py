from typing import Any

import click

from muster.console.output import show_json
from muster.spec.options import JobFile

_SCALAR = {"type": ["string", "number", "boolean"]}
# Values that people write in more ways than the model's own type says.
_EITHER = (
    "gpus", "nproc_per_node", "nnodes", "hang_timeout", "busy_timeout", "time", "shutdown_timeout",
    "gpu_memory", "gpu_model", "name", "tee", "redirects", "local_ranks_filter", "rdzv_id",
)  # fmt: skip
_LISTS = ("args", "after", "node")


@click.command()
def schema() -> None:
    """Print the JSON Schema of a job's spec, for editors and other programs."""
    show_json(job_schema())


def job_schema() -> dict[str, Any]:
    result = JobFile.model_json_schema()
    for name, field in result["properties"].items():
        field.pop("title", None)
        if name in (*_EITHER, *_LISTS):
            field.pop("anyOf", None)
            field["type"] = ["string", "number", "null", *(["array"] if name in _LISTS else [])]
            field.update({"items": _SCALAR} if name in _LISTS else {})
    result["properties"]["env"].update(type=["object", "array"], additionalProperties=_SCALAR)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **result,
        "title": "Muster job",
    }
