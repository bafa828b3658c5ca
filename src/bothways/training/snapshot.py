"""A learner's weights and optimizer state as whole tensors, which any number of processes can resume."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from bothways.errors import BothwaysError
from bothways.model.loading import quiet
from bothways.runs.folder import OPTIMIZER, TERMS
from bothways.training.learner import Learner


@dataclass(frozen=True)
class Snapshot:
    learner: Learner
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]

    @classmethod
    def of(cls, learner: Learner) -> "Snapshot":
        """Every process must take it, and only the first one's holds anything."""

        def kept(tensor: Tensor) -> Tensor:
            whole = learner.cluster.whole(tensor)
            return whole.cpu() if learner.cluster.rank == 0 else whole.new_empty(0)

        is_adapter = learner.settings.is_adapter
        weights = learner.model_parameters if is_adapter else learner.model.state_dict(keep_vars=True)
        by_identity = {id(weight): kept(weight) for weight in weights.values()}  # tied weights stay tied
        moments = {
            f"{name}/{key}": kept(value)
            for name, parameter in learner.parameters.items()
            for key, value in learner.adam.state.get(parameter, {}).items()
        }
        return cls(learner, {name: by_identity[id(weight)] for name, weight in weights.items()}, moments)

    def write(self, folder: Path) -> None:
        model = self.learner.model
        if self.learner.settings.is_adapter:
            from peft import get_peft_model_state_dict

            adapter = get_peft_model_state_dict(model, self.weights, save_embedding_layers=False)
            save_file(adapter, folder / "adapter_model.safetensors", {"format": "pt"})
            model.active_peft_config.save_pretrained(folder)
        else:
            with quiet():
                model.save_pretrained(folder, state_dict=self.weights)
        if own := self.learner.objective.modules.state_dict():
            save_file(own, folder / TERMS)
        save_file(self.moments, folder / OPTIMIZER)


def restore_optimizer(learner: Learner, folder: Path) -> None:
    learner.objective.restore(folder / TERMS)
    for entry, value in load_file(folder / OPTIMIZER).items():
        name, key = entry.rsplit("/", 1)
        if (parameter := learner.parameters.get(name)) is None:
            raise BothwaysError(
                f"{folder} has a weight, {name}, that the model lacks; use the versions in run.json."
            )
        value = value.clone()  # off the file, which will be deleted in its turn
        if value.ndim:
            value = learner.cluster.placed_like(value, parameter)
        elif not learner.cluster.is_sharded:  # the fused kernel wants the count of steps on its device
            value = value.to(parameter.device)
        learner.adam.state[parameter][key] = value
