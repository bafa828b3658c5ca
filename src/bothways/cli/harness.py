"""bothways harness"""

import sys

from typer import Context

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def harness(context: Context) -> None:
    """Run lm-evaluation-harness, with its own flags and --model bothways."""
    from bothways.evaluation.preparing import require_harness

    require_harness()
    from lm_eval.__main__ import cli_evaluate

    import bothways.evaluation.harness  # noqa: F401 (it registers the model)

    ours, sys.argv = sys.argv, ["bothways harness", *context.args]
    try:
        cli_evaluate()
    finally:
        sys.argv = ours
