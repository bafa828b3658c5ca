"""The gap-filling tasks, one a file. Each turns a row of its data into a gap and the right fill."""

from bothways.tasks.cloze import CLOZE
from bothways.tasks.code_infill import CODE_INFILL
from bothways.tasks.winogrande import WINOGRANDE

TASKS = {task.name: task for task in (CLOZE, WINOGRANDE, CODE_INFILL)}
