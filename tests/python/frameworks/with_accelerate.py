import torch
from accelerate import Accelerator

from common import BATCH, final_loss, loss_of, network, report, samples

accelerator = Accelerator(cpu=True)
model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
loader = torch.utils.data.DataLoader(samples(), BATCH)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward(loss_of(model, inputs, targets))
    optimizer.step()
assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1]
report(final_loss(accelerator.unwrap_model(model)))
accelerator.end_training()
