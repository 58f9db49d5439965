"""The results folder: results.json, which is rewritten as each job ends, and each job's log."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.scheduler import Result, Status
from ftcli.disk.staging import write_file

_FILE = "results.json"
_UNFINISHED = (Status.CUT_OFF, Status.NOT_STARTED)


@dataclass
class Results:
    folder: Path
    machine: dict[str, Any]  # as machine.py prints it
    jobs: dict[str, Result]

    @classmethod
    def read(cls, folder: Path) -> "Results":
        if not (folder / _FILE).exists():
            sys.exit(f"{folder} has no {_FILE}.\n  Give the results folder of a run of the benchmark.")
        stored = json.loads((folder / _FILE).read_bytes())
        jobs = {name: Result(**job | {"status": Status(job["status"])}) for name, job in stored["jobs"].items()}
        return cls(folder, stored["machine"], jobs)

    @classmethod
    def open(cls, folder: Path, machine: dict[str, Any]) -> "Results":
        """Returns the stored results to add to, or empty results. Figures from two kinds of device never mix."""
        if not (folder / _FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            return cls(folder, machine, {})
        results = cls.read(folder)
        if results.machine["device"] != machine["device"]:
            cause = f"{folder} has results from {results.machine['device']}, and this is {machine['device']}."
            sys.exit(f"{cause}\n  Give another --folder.")
        return results

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    def has_finished(self, name: str) -> bool:
        return name in self.jobs and self.jobs[name].status not in _UNFINISHED

    def keep(self, name: str, result: Result) -> None:
        """Stores a job's result. If the time limit has stopped the job, an earlier, finished result stays."""
        if not (result.status in _UNFINISHED and self.has_finished(name)):
            self.jobs[name] = result
        stored = {"machine": self.machine, "jobs": {name: asdict(job) for name, job in self.jobs.items()}}
        write_file(self.folder / _FILE, json.dumps(stored, indent=1))
