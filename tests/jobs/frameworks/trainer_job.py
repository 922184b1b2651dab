import torch
from faults import misbehave
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, **others):
        if state.global_step == 3:
            misbehave(args.process_index)


arguments = TrainingArguments(
    "trained",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=6,
    per_device_train_batch_size=2,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    report_to=[],
)
assert arguments.world_size == 2
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
trainer = Trainer(
    GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data, callbacks=[Fault()]
)
trainer.train()
