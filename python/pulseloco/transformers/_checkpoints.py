"""This rank's files in a Trainer's checkpoints.

Each file's name has the *job*, which is new each time that training starts or resumes, and so tells
a checkpoint from another of the same step.
"""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import torch

from pulseloco import NotFoundError
from pulseloco.transformers import _ranks


def _job_of(file: Path) -> str:
    return file.stem.rpartition("-")[2]


def is_whole(checkpoint: Path) -> bool:
    """A machine that loses power may leave files cut short, even those that were written first."""
    try:
        for file in checkpoint.rglob("*.json"):
            json.loads(file.read_bytes())
        for file in checkpoint.rglob("*.safetensors"):
            safetensors.safe_open(file, "pt")
    except (ValueError, safetensors.SafetensorError):
        return False
    archives = (x for x in checkpoint.iterdir() if x.suffix in (".pt", ".pth", ".bin"))
    return (checkpoint / "trainer_state.json").exists() and all(map(zipfile.is_zipfile, archives))


def has_weights(checkpoint: Path, model: torch.nn.Module) -> bool:
    """Whether the Trainer has saved all FP32 parameters as they are, under names that it loads."""
    saved = set()
    for file in checkpoint.glob("model*.safetensors"):
        tensors: Any = safetensors.safe_open(file, "pt")
        names = tensors.keys()
        saved |= {name for name in names if tensors.get_slice(name).get_dtype() == "F32"}
    found = {id(x) for name, x in model.named_parameters(remove_duplicate=False) if name in saved}
    return all(id(each) in found for each in model.parameters() if each.dtype == torch.float32)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._prefix = f"pulseloco-{_ranks.rank()}-"
        self._job = ""

    def folder_of(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def _files_in(self, checkpoint: Path) -> list[Path]:
        return list(checkpoint.glob(f"{self._prefix}*.pt"))

    def _file_in(self, checkpoint: Path) -> Path:
        if not (files := self._files_in(checkpoint)):
            raise NotFoundError(f"{checkpoint} has no pulseloco state for rank {_ranks.rank()}")
        return files[0]

    def finished(self) -> list[tuple[int, str]]:
        """Return each one's step and job."""
        return [
            (int(step), _job_of(file))
            for file in self.folder.glob(f"checkpoint-*/{self._prefix}*.pt")
            if (step := file.parent.name.removeprefix("checkpoint-")).isdigit()
        ]

    def identify(self, checkpoint: Path) -> tuple[int, str]:
        """Return the step and job of a checkpoint with any name."""
        job = _job_of(self._file_in(checkpoint))
        return json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"], job

    def read(self, checkpoint: Path) -> Any:
        file = self._file_in(checkpoint)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)

    def _marks(self) -> list[Path]:
        return list(self.folder.glob(f".{self._prefix}*.unsaved"))

    def jobs_yet_to_save(self) -> list[str]:
        """Tells a rank that was killed before its first checkpoint from one that lost its disk."""
        return list(map(_job_of, self._marks()))

    def unmark(self) -> None:
        for each in self._marks():
            each.unlink()

    def begin(self, job: str, resumed: Path | None) -> None:
        self._job = job
        self.unmark()
        if resumed is not None and resumed.parent.resolve() == self.folder.resolve():
            # save_total_limit removes the oldest, which must be those that no other site has.
            os.utime(resumed)
        elif resumed is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f".{self._prefix}{job}.unsaved").touch()

    def forget(self, step: int) -> None:
        """Call it before the Trainer writes a checkpoint, which may replace an older one."""
        for file in self._files_in(self.folder_of(step)):
            file.unlink()

    def save(self, step: int, state: Any) -> None:
        """The file appears whole and after the Trainer's, so it marks a finished checkpoint."""
        file = self.folder_of(step) / f"{self._prefix}{self._job}.pt"
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)
