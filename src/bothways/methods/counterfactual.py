"""What CaLR asks of a batch: one effect a layout, all searched side by side in shared passes."""

import torch
from torch import Tensor

from bothways.methods.terms import Batch


class Counterfactuals:
    def __init__(self, batch: Batch, depth: int, reverse_weight: float) -> None:
        self._batch, self._depth, self._layouts, guides = batch, depth, [], []
        for built in batch.layouts:
            if built.guide is not None:
                row = int(built.guide.any(1).nonzero())
                self._layouts.append(built.keeping(slice(row, row + 1)))
                guides.append(built.guide[row])
        device, guide = batch.targets.device, torch.cat(guides)
        lengths = torch.tensor([len(built) for built in self._layouts])
        self._owners = torch.repeat_interleave(lengths).to(device)  # [slots]
        self._is_free = (torch.cat([built.tokens for built in self._layouts]) != batch.examples[0].mask).to(
            device
        )
        self._weights = ((guide == 0) + reverse_weight * (guide < 0)).to(device)
        self._targets = torch.cat([built.targets for built in self._layouts])[:, None].to(device)
        self._rivals: Tensor | None = None  # fixed by the first pass

    def slope(self, delta: Tensor | None, differentiable: bool, of_margin: bool = False) -> Tensor:
        """∇l at δ [slots, width], or at 0. The margin's has the same direction, and never underflows."""
        shifts = [] if delta is None else [delta]

        def visit(depth: int, states: Tensor) -> Tensor:
            if depth != self._depth:
                return states
            if delta is None:
                precise = torch.promote_types(states.dtype, torch.float32)
                shifts.append(torch.zeros_like(states, dtype=precise, requires_grad=True))
                self.state_length = self._sums(states.detach().norm(dim=1) * self._is_free) / self._sums(
                    self._is_free.to(precise)
                )
            return states + (shifts[0] * self._is_free[:, None]).to(states.dtype)

        logits = self._batch.run(self._layouts, visit, fused=not differentiable)
        if self._rivals is None:
            self._rivals = logits.detach().scatter(1, self._targets, -torch.inf).argmax(1, keepdim=True)
        margins = (logits.gather(1, self._targets) - logits.gather(1, self._rivals)).to(shifts[0].dtype)
        self.flipped = margins.detach() < 0
        value = margins if of_margin else torch.nn.functional.softplus(margins)
        return torch.autograd.grad(value.sum(), shifts[0], create_graph=differentiable)[0]

    def outside(self, delta: Tensor) -> Tensor:
        """R [layouts]: the weighted share of δ that lies outside the causes."""
        squares = delta.square().sum(1)
        return self._sums(squares * self._weights) / (self._sums(squares) + 1e-18)

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        return self._sums((first * second).sum(1))

    def each_slot(self, values: Tensor) -> Tensor:
        return values[self._owners, None]

    def _sums(self, values: Tensor) -> Tensor:
        precise = values.to(torch.promote_types(values.dtype, torch.float32))
        return precise.new_zeros(len(self._layouts)).index_add(0, self._owners, precise)
