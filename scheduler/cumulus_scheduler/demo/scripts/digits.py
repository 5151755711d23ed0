"""A small transformer reads scikit-learn's 8x8 digits a row at a time. Nothing here knows of Cumulus."""

import hashlib

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class DigitReader(lightning.LightningModule):
    def __init__(self, width: int = 64, layers: int = 2, learning_rate: float = 2e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embed = nn.Linear(8, width)
        self.position = nn.Parameter(torch.randn(8, width) / 10)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), layers)
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.encoder(self.embed(images) + self.position).mean(dim=1))
        return logits

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_accuracy", (self(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])


if __name__ == "__main__":
    lightning.seed_everything(0)
    torch.set_num_threads(1)
    digits = load_digits()
    dataset = TensorDataset(torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target))
    training, validation = random_split(dataset, [0.8, 0.2])
    model = DigitReader()
    trainer = lightning.Trainer(
        max_epochs=20,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(training, batch_size=32, shuffle=True), DataLoader(validation, batch_size=32))
    torch.save(model.state_dict(), "model.pt")
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    accuracy, checksum = trainer.callback_metrics["val_accuracy"], hashlib.sha256(weights.tobytes()).hexdigest()[:12]
    print(f"Validation accuracy {accuracy:.1%} after {trainer.global_step} steps, with weights {checksum}.")
