"""Tells two spirals apart with Lightning, configured by Hydra.

python train.py                             # one training
python train.py -m hparams_search=spirals   # a sweep; run it again to go on after an interruption
"""

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sweeper


def spirals(count, seed):
    generator = torch.Generator().manual_seed(seed)
    radius, label = torch.rand(count, generator=generator), torch.arange(count) % 2
    angle = 2 * torch.pi * radius + torch.pi * label
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return TensorDataset(points + 0.03 * torch.randn(count, 2, generator=generator), label)


class Classifier(lightning.LightningModule):
    def __init__(self, width, make_optimizer):
        super().__init__()
        layers = [nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.Linear(width, 2))
        self.make_optimizer = make_optimizer

    def training_step(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self.network(points), labels)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg):
    model = Classifier(cfg.width, instantiate(cfg.optimizer))
    train = DataLoader(spirals(1024, seed=0), batch_size=cfg.batch_size, shuffle=True)
    validation = DataLoader(spirals(512, seed=1), batch_size=512)
    trainer = instantiate(
        cfg.trainer,
        callbacks=[instantiate(callback) for callback in cfg.callbacks.values()],
        default_root_dir=HydraConfig.get().runtime.output_dir,
    )
    # An interrupted trial goes on from its checkpoint. Outside a sweep there is no trial.
    trial = sweeper.current_trial()
    trainer.fit(model, train, validation, ckpt_path=trial.last_checkpoint if trial else None)
    return trainer.validate(model, validation)[0]["val_loss"]


if __name__ == "__main__":
    main()
