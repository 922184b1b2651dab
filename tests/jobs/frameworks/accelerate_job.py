import torch
from accelerate import Accelerator
from faults import misbehave
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.randn(32, 4), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for index, batch in enumerate(loader):
    if index == 2:
        misbehave(accelerator.process_index)
    loss = model(batch).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.gather(loss)
accelerator.wait_for_everyone()
accelerator.save(accelerator.get_state_dict(model), "trained.pt")
accelerator.end_training()
