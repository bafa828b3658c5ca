"""The evaluation tasks, one a file. Each turns a row of its data into a gap and the right fill."""

from bothways.errors import BothwaysError, suggest
from bothways.tasks.cloze import CLOZE
from bothways.tasks.code_infill import CODE_INFILL
from bothways.tasks.task import Task
from bothways.tasks.winogrande import WINOGRANDE

TASKS = {task.name: task for task in (CLOZE, WINOGRANDE, CODE_INFILL)}


def find_task(name: str) -> Task:
    if name not in TASKS:
        raise BothwaysError(f"Unknown task {name!r}{suggest(name, TASKS)}; use {', '.join(TASKS)}.")
    return TASKS[name]
