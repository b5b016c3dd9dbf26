import lightning.pytorch as pl
import torch


class MyModel(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.fc = torch.nn.Linear(4, width)

    def training_step(self, batch):
        return self.fc(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = MyModel(width=2)
loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4)
