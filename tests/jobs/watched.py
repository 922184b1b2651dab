"""Trains until the test says otherwise: rank 1 stands still while there is a file "stall"."""

from job import *  # noqa: F403

# ruff: noqa: F405

join()
model = ddp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
going, step = torch.ones(1), 0
while going.item():
    step += 1
    optimizer.zero_grad()
    # The loss tells its step, and is read for no point of the curve once the steps are many.
    (model(torch.randn(8, 4)).sum() * 0 + step).backward()
    optimizer.step()
    if RANK == 0 and step % 20 == 0:
        tell(f"step {step}: val_acc={step / (step + 100):.4f} <b>&</b>")
    time.sleep(0.02)
    while RANK == 1 and Path("stall").exists():
        time.sleep(2)  # stands still, and wakes too seldom to count as active
    going[0] = not Path("go").exists()
    dist.all_reduce(going, dist.ReduceOp.MIN)  # waits
leave()
