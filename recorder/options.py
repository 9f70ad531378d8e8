"""A recording's options as this process holds them, with its right to the trace's path."""

import os
from dataclasses import dataclass, replace

from tracetui.job import paths
from tracetui.job.launchers import JobContext, current_job_context, job_id
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace.metadata import Header
from tracetui.trace.options import RecordingOptions


@dataclass(frozen=True)
class Options(RecordingOptions):
    """A recording's options, with the job that this process belongs to."""

    launch: JobContext = paths.NAMED_JOB

    def check_path(self, place: tuple[int, int]) -> None:
        """Raise if this rank may not write the trace."""
        if self.force:
            paths.check_replaceable(self.path)
        else:
            paths.check_free(self.path, run_id=self.run_id, place=place, launch=self.launch)

    def would_replace(self, place: tuple[int, int]) -> bool:
        """Whether opening the trace would delete an earlier job's."""
        return self.force and paths.is_taken(self.path, self.run_id, place, self.launch)

    def claim(self, header: Header) -> TraceWriter:
        """Create the file of the header's rank."""
        return paths.claim(self.path, header, force=self.force, launch=self.launch)


def checked_options(path: str | os.PathLike[str], **keywords: object) -> Options:
    options = Options.checked(path, keywords, job_id(os.environ))
    # `tracetui record` and `hunt` pass their receipts, or None. Each `with` block stands alone.
    command_id = os.path.basename(options.receipts or options.run_id)[-100:] or "job"
    launch = current_job_context(
        id_is_local=options.id_is_local,
        receipts=options.receipts,
        command_id=command_id if "receipts" in keywords else os.urandom(8).hex(),
    )
    return replace(options, launch=launch)
