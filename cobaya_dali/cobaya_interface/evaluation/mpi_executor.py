"""Distribution of tasks over MPI ranks.

The root rank runs the forecast, and the other ranks only execute its tasks. Results therefore do
not depend on the number of ranks. Without MPI, the root executes the tasks itself.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cobaya import mpi

# A rank polls a barrier with exponential backoff. This is the first interval, in seconds.
MIN_POLL_SECONDS = 1e-4
# The longest interval, which bounds the latency of a task.
MAX_POLL_SECONDS = 0.005
# The factor by which the interval grows after each poll.
POLL_BACKOFF_FACTOR = 1.2


class MpiExecutor:
    """Runs named tasks of one argument. Every rank must register the same tasks."""

    def __init__(self, *, use_mpi: bool) -> None:
        self.rank_count = mpi.size() if use_mpi else 1
        self._tasks: dict[str, Callable[[Any], Any]] = {}

    def register_tasks(self, tasks: Mapping[str, Callable[[Any], Any]]) -> None:
        """Register `tasks` on this rank, replacing any of the same names."""
        self._tasks.update(tasks)

    def run_on_root[T](self, job: Callable[[], T]) -> T | None:
        """Run `job` on the root, while the other ranks execute its tasks and then return None."""
        if self.rank_count == 1:
            return job()
        with mpi.ProcessState("forecast"):
            if mpi.is_main_process():
                result = job()
                self._scatter_and_run([None] * self.rank_count)
                # The other ranks have returned, so any task that the result needs later runs here.
                self.rank_count = 1
                return result
            # `gather` returns a list on every rank, so only the stop message gives None.
            while self._scatter_and_run(None) is not None:
                pass
        return None

    def map_task(self, task_name: str, arguments: Sequence[Any]) -> list[Any]:
        """Run a task on every rank with its element of `arguments`, and return the results."""
        if self.rank_count == 1:
            return [self._tasks[task_name](arguments[0])]
        return self._scatter_and_run([(task_name, argument) for argument in arguments]) or []

    def broadcast_task(self, task_name: str, argument: Any) -> None:
        """Run a task with the same argument on every rank."""
        self.map_task(task_name, [argument] * self.rank_count)

    def check_errors(self) -> None:
        """Raise if another rank has failed. Long tasks call this between steps."""
        if self.rank_count > 1:
            mpi.check_errors()

    def _scatter_and_run(self, messages: list[Any] | None) -> list[Any] | None:
        """Send each rank its (task name, argument), run the task and gather the results.

        Only the root passes `messages`. A message of None stops its rank, and returns None.
        """
        self._wait_at_barrier()
        message = mpi.scatter(messages)
        if message is None:
            return None
        task_name, argument = message
        result = self._tasks[task_name](argument)
        self._wait_at_barrier()
        return mpi.gather(result)

    def _wait_at_barrier(self) -> None:
        # A blocking barrier would spin on a core that the root needs, and miss other ranks' errors.
        request = mpi.get_mpi_comm().Ibarrier()
        poll_seconds = MIN_POLL_SECONDS
        while not request.Test():
            self.check_errors()
            time.sleep(poll_seconds)
            poll_seconds = min(POLL_BACKOFF_FACTOR * poll_seconds, MAX_POLL_SECONDS)
