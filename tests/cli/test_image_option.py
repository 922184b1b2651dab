"""What --image refuses with no Apptainer at hand. tests/system/test_images.py has the rest."""

import pytest

from muster.errors import BadInput
from muster.spec.submission import spec_for_queue


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("missing.sif", "there is no image .*/missing.sif"),
        ("docker://pytorch/pytorch", "apptainer pull image.sif docker://pytorch/pytorch"),
        ("there.sif", "no `apptainer` in PATH"),
        ("", "--image"),
    ],
)
def test_an_image_that_cannot_be_used_is_refused_with_the_reason(
    image, words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("train.py", "there.sif"):
        (tmp_path / name).touch()
    with pytest.raises(BadInput, match=words):
        spec_for_queue(["train.py"], {"image": image})
