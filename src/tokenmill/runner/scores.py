"""Log-probabilities on the host. Free of torch, like everything that a step's report holds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TokenLogprobs(NamedTuple):
    """Column 0 is the actual token, and the likeliest ones follow."""

    ids: NDArray[np.int32]  # [positions, 1 + k]
    values: NDArray[np.float32]  # [positions, 1 + k]
    ranks: NDArray[np.int32]  # [positions]: of the actual token, from 1


class PromptLogprobs(NamedTuple):
    sequence_id: int
    first_position: int  # row i scores prompt[first_position + i]
    logprobs: TokenLogprobs
