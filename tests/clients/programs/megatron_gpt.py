"""megatron-core without Transformer Engine: a bf16 GPT with every Apex fusion on."""

import copy

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from tests.clients.programs.common import class_of, one_rank

LENGTH, VOCABULARY, STEPS = 128, 512, 8


def build(with_apex):
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    config = TransformerConfig(
        num_layers=2, hidden_size=1024, num_attention_heads=8, bf16=True,
        params_dtype=torch.bfloat16, hidden_dropout=0.0, attention_dropout=0.0,
        persist_layer_norm=with_apex, masked_softmax_fusion=with_apex,
        gradient_accumulation_fusion=with_apex,
    )  # fmt: skip
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda().bfloat16()
    model = DistributedDataParallel(
        config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt
    )
    options = OptimizerConfig(lr=1e-4, bf16=True, params_dtype=torch.bfloat16, clip_grad=1.0)
    return model, get_megatron_optimizer(options, [model], use_gloo_process_groups=False)


def step(model, optimizer, tokens):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    positions = torch.arange(LENGTH, device="cuda").expand(len(tokens), -1)
    hidden = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    for _ in range(2):  # The second pass accumulates.
        loss = model(tokens[:, :-1], positions, hidden, labels=tokens[:, 1:]).mean()
        loss.backward()
    model.finish_grad_sync()
    _, norm, _ = optimizer.step()
    return [loss.item(), float(norm)]


def main(device, folder, with_apex):
    one_rank("nccl", folder)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tokens = torch.randint(VOCABULARY, (4, LENGTH + 1)).cuda()
    model, optimizer = build(with_apex)
    history = [step(model, optimizer, tokens) for _ in range(STEPS // 2)]
    weights, state = copy.deepcopy((model.module.state_dict(), optimizer.state_dict()))
    history += [step(model, optimizer, tokens) for _ in range(STEPS // 2)]
    model, optimizer = build(with_apex)
    model.module.load_state_dict(weights)
    optimizer.load_state_dict(state)
    history += [step(model, optimizer, tokens) for _ in range(STEPS // 2)]
    losses, norms = torch.tensor(history).T
    classes = [class_of(optimizer.chained_optimizers[0].optimizer)]
    torch.distributed.destroy_process_group()
    return {"values": {"losses": losses, "gradient norms": norms}, "classes": classes}
