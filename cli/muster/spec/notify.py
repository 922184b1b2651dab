"""Where a job's notices go: --notify, or else the user's configuration. No error quotes a URL."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

from muster import places
from muster.errors import BadInput
from muster_coordinator.notices import allow_list, sender
from muster_proto import specs
from muster_proto.job_pb2 import JobSpec
from muster_proto.util.files import FileError
from muster_proto.util.yaml_file import YamlFile

OFF = "off"


def parse_urls(value: object) -> list[str]:
    """One or a list. Commas do not divide them, since URLs hold commas."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("give a URL, or a list of them")
    if (urls := [str(item).strip() for item in items]) == [OFF]:
        return urls
    urls = specs.checked_notice_urls(urls)
    for url in urls:
        # Apprise takes most of a second to load, so only an unusual service waits for its word.
        service = specs.notice_service(url)
        usual = service in allow_list.HOSTED or service in allow_list.ON_A_SERVER
        if not (usual or sender.is_known(url)):
            raise ValueError(
                f"Apprise cannot use this {service}:// URL; a plain webhook is jsons://HOST/PATH"
            )
    return urls


Urls = Annotated[list[str], BeforeValidator(parse_urls)]


class Configuration(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, hide_input_in_errors=True)

    notify: Urls = []


def add_recipients(spec: JobSpec, given: list[str]) -> None:
    path = places.configuration_file()
    if not given and os.path.exists(path):
        try:
            given = YamlFile(path, may_be_empty=True).read_as(Configuration).notify
        except FileError as error:
            raise BadInput(str(error)) from error
        spec.notify_is_default = True
    spec.notify.extend(url for url in given if url != OFF)


def hide_from_process_list(urls: Iterable[str]) -> None:
    """Overwrite them in this process's command line, which every account can read."""
    if not (hidden := sorted(map(os.fsencode, set(urls) - {OFF, ""}), key=len, reverse=True)):
        return
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        # arg_start and arg_end in proc_pid_stat(5).
        start, end = map(
            int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47]
        )
        line = os.pread(memory.fileno(), end - start, start)
        for url in hidden:
            line = line.replace(url, b"*" * len(url))
        os.pwrite(memory.fileno(), line, start)
