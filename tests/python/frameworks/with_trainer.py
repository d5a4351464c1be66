import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from common import BATCH, STEPS, report

torch.manual_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=96, n_positions=16, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
tokens = (torch.randint(96, (2 * STEPS * BATCH, 1)) + torch.arange(16)) % 96
arguments = TrainingArguments(
    "output",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=STEPS,
    per_device_train_batch_size=BATCH,
    learning_rate=0.01,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
trainer.train()
report(model.eval()(tokens, labels=tokens).loss.item())
