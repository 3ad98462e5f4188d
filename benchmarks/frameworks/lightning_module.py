"""A Lightning module that logs its loss, and is validated."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(16, 32), torch.nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.hidden(x).relu())

    def training_step(self, batch, index):
        x, y = batch
        loss = torch.nn.functional.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


Classifier.log = torch.compiler.disable(Classifier.log)
torch.manual_seed(0)
data = TensorDataset(torch.randn(60, 16), torch.randint(4, (60,)))
model = torch.compile(Classifier())
trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", enable_checkpointing=False)
trainer.fit(model, DataLoader(data, batch_size=8), DataLoader(data, batch_size=30))
print(trainer.callback_metrics)
