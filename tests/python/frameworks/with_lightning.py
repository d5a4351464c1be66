import lightning
import torch

from common import BATCH, final_loss, loss_of, network, report, samples


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, _index):
        loss = loss_of(self.network, *batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


model = Regression()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_progress_bar=False
)
trainer.fit(model, torch.utils.data.DataLoader(samples(), BATCH))
report(final_loss(model.network))
