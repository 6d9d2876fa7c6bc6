"""DeepSpeed's ZeRO stages, which swap an optimizer's groups and parameters under it."""

import os

import torch

from tests.clients.programs.common import class_of, flat, one_rank


def train(deepspeed, device, optimizer_class, stage, folder, resume):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    batches = torch.randn(6, 4, 16).to(device)
    groups = [
        {"params": [model[0].weight, model[2].weight], "weight_decay": 0.1},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0.0},
    ]
    optimizer = optimizer_class(groups, lr=1e-2, eps=1e-4)
    config = {
        "train_batch_size": 4,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if resume:
        engine.load_checkpoint(str(folder))
    for step in range(engine.global_steps, len(batches)):
        engine.backward(engine(batches[step]).square().mean())
        engine.step()
        if step == 2:
            engine.save_checkpoint(str(folder))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return flat(model.parameters()), class_of(optimizer)


def main(device, folder, with_apex):
    os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    import deepspeed

    if device.type == "cpu":  # Its shared-memory transport would be compiled on the spot.
        deepspeed.comm.torch.build_shm_op = lambda: None
    one_rank("nccl" if device.type == "cuda" else "gloo", folder)
    optimizer_class = torch.optim.AdamW
    if with_apex:
        from apex.optimizers import FusedAdam as optimizer_class
    values = {}
    for stage in (1, 2, 3):
        for resume in (False, True):
            values[f"stage {stage}, resumed: {resume}"], used = train(
                deepspeed, device, optimizer_class, stage, folder / str(stage), resume
            )
    torch.distributed.destroy_process_group()
    return {"values": values, "classes": [used]}
