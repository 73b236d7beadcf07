import os
import shutil

import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

from benchmarks.workload import job


def saved_steps():
    return sorted(int(path.name.removeprefix("step_")) for path in job.FOLDER.glob("step_*"))


def start_process_group():
    """Keep each attempt's keys apart, as distctx does.

    torchrun's store outlives a restart. Left to Accelerate, the first rank to come back can read
    the address of a rank that has died, and fails to connect.
    """
    shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(f"attempt{os.environ['TORCHELASTIC_RESTART_COUNT']}", shared)
    dist.init_process_group("gloo", store=store, rank=job.RANK, world_size=job.SIZE)


start_process_group()
accelerator = Accelerator(cpu=True)
model, optimizer = job.build()
loader = DataLoader(job.Samples(), batch_size=job.BATCH)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
done = max(saved_steps(), default=0)
if done:
    accelerator.load_state(job.FOLDER / f"step_{done}")
for step, batch in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
    job.begin(step)
    accelerator.backward(job.loss_of(model, batch))
    optimizer.step()
    optimizer.zero_grad()
    job.end(step)
    if step % job.SAVE_EVERY == 0:
        accelerator.save_state(job.FOLDER / f"step_{step}")
        accelerator.wait_for_everyone()  # or a fault could strike while the leader still writes
        for old in saved_steps()[:-2] if accelerator.is_main_process else ():
            shutil.rmtree(job.FOLDER / f"step_{old}")
job.keep(accelerator.unwrap_model(model))
accelerator.end_training()
