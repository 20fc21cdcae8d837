"""lm-eval's own command line, with `--model tokenmill`. It has no hook for plug-ins."""

import sys

from tokenmill.errors import SettingsError
from tokenmill.evals.extra import needing_lm_eval

if __name__ == "__main__":
    try:
        with needing_lm_eval():
            from lm_eval.__main__ import cli_evaluate

            import tokenmill.evals.backend  # noqa: F401
    except SettingsError as error:
        sys.exit(f"error: {error}")
    cli_evaluate()
