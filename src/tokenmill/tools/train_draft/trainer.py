"""A head and its optimizer: one step, an evaluation, and the state that a checkpoint holds."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from tokenmill.errors import ModelError
from tokenmill.runner.memory import is_out_of_memory
from tokenmill.tools.progress import progress_bar
from tokenmill.tools.train_draft.acceptance import DRAFTS, Acceptance, decode, repeated_share
from tokenmill.tools.train_draft.examples import Example
from tokenmill.tools.train_draft.head import TrainableHead
from tokenmill.tools.train_draft.loss import LOGITS_AT_ONCE, backpropagate
from tokenmill.tools.train_draft.pack import Pack, grouped
from tokenmill.tools.train_draft.schedule import Step
from tokenmill.tools.train_draft.shape import HeadShape
from tokenmill.tools.train_draft.teacher import Teacher

PACK_TOKENS = 2048  # a step adds up the gradients of as many packs as it takes
_BETAS = 0.9, 0.95
_LARGEST_GRADIENT = 0.5


class Trainer:
    """Weights are float32. Matmuls are bfloat16, unless the target runs in float32."""

    def __init__(self, teacher: Teacher, shape: HeadShape, unroll_steps: int) -> None:
        self._teacher, self._unroll_steps = teacher, unroll_steps
        is_float32 = teacher.embeddings.dtype == torch.float32
        self.dtype = torch.float32 if is_float32 else torch.bfloat16
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.head = TrainableHead(shape).to(teacher.device)
        self._optimizer = torch.optim.AdamW(
            self.head.parameters(), betas=_BETAS, weight_decay=0, fused=True
        )
        self._pack_tokens = PACK_TOKENS
        self.steps_done = 0

    def start(self, examples: Sequence[Example]) -> None:
        self.head.start_from(next(self._packs(examples, keep=True)), self._teacher.output_weight)

    def find_gradients(self, step: Step, *, will_recur: bool) -> float:
        """Returns the loss. Stopping in here leaves the state as it was."""
        longest = max(len(each.ids) for each in step.examples)
        while True:
            try:
                return self._add_up_gradients(step, will_recur)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._pack_tokens <= longest:
                    raise
                self._pack_tokens //= 2

    def update(self, step: Step) -> None:
        self._optimizer.param_groups[0]["lr"] = step.learning_rate
        self._optimizer.step()
        self.steps_done += 1

    def evaluate(self, examples: Sequence[Example]) -> Acceptance:
        """Each of them is a prompt and the target's greedy answer."""
        requests = []
        with progress_bar("Evaluating", len(examples), "prompt") as progress:
            for example in examples:
                drafts = self._draft(Pack.of([self._teacher.lesson(example, keep=True)]))
                requests.append(decode((drafts.cpu().numpy() == example.drafted()).tolist()))
                progress.update()
        answers = [each.ids[len(each.prompt) :].tolist() for each in examples]
        return Acceptance(requests, repeated_share(answers))

    def state(self) -> dict[str, Tensor]:
        state = {f"head.{name}": tensor for name, tensor in self.head.state_dict().items()}
        for name, weight in self.head.named_parameters():
            state |= {f"{key}.{name}": each for key, each in self._optimizer.state[weight].items()}
        state["vocabulary"] = self._teacher.vocabulary
        return state | {"steps_done": torch.tensor(self.steps_done)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.head.load_state_dict({name: state[f"head.{name}"] for name in self.head.state_dict()})
        moments = {
            index: {key: state[f"{key}.{name}"] for key in ("step", "exp_avg", "exp_avg_sq")}
            for index, (name, _) in enumerate(self.head.named_parameters())
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        self.steps_done = int(state["steps_done"])

    def _add_up_gradients(self, step: Step, will_recur: bool) -> float:
        teacher, head = self._teacher, self.head
        self._optimizer.zero_grad()
        loss = torch.zeros((), device=teacher.device)
        for pack in self._packs(step.examples, keep=will_recur):
            with self._autocast():
                outputs = head(pack, teacher.embeddings, self._unroll_steps)
            loss += backpropagate(
                outputs,
                head.lm_head,
                pack.lesson,
                teacher.output_weight,
                step.tokens,
                self._autocast,
            )
        if not torch.nn.utils.clip_grad_norm_(head.parameters(), _LARGEST_GRADIENT).isfinite():
            is_float16 = teacher.embeddings.dtype == torch.float16
            raise ModelError(
                f"the gradients of step {self.steps_done + 1} are not finite; "
                f"try {'--dtype bfloat16' if is_float16 else 'a lower --learning-rate'}"
            )
        return float(loss)

    def _draft(self, pack: Pack) -> Tensor:
        """-> the target's ids, [DRAFTS, drafting rows]."""
        teacher = self._teacher
        size = max(1, LOGITS_AT_ONCE // (DRAFTS * len(teacher.vocabulary)))
        with torch.no_grad(), self._autocast():
            parts = self.head(pack, teacher.embeddings, DRAFTS).split(size, dim=1)
            chosen = torch.cat([self.head.lm_head(part).argmax(dim=2) for part in parts], dim=1)
        return teacher.vocabulary[chosen]

    def _packs(self, examples: Sequence[Example], *, keep: bool) -> Iterator[Pack]:
        for group in grouped(examples, lambda each: len(each.ids), self._pack_tokens):
            yield Pack.of([self._teacher.lesson(each, keep=keep) for each in group])

    def _autocast(self) -> AbstractContextManager[object]:
        is_on = self.dtype == torch.bfloat16
        return torch.autocast(self._teacher.device.type, torch.bfloat16, enabled=is_on)
