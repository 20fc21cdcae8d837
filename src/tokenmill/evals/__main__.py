"""lm-eval's own command line, with `--model tokenmill`. It has no hook for plug-ins."""

from lm_eval.__main__ import cli_evaluate

import tokenmill.evals.backend  # noqa: F401

if __name__ == "__main__":
    cli_evaluate()
