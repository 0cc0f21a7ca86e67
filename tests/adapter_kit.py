"""Models of the zoo with peft adapters."""

import warnings

import peft
import torch
import zoo

TEXT = zoo.tokens(4, 16)


def lora(base, task_type="CAUSAL_LM", **options):
    with warnings.catch_warnings():  # peft's advice on ties and on Conv1D
        warnings.simplefilter("ignore")
        return peft.get_peft_model(base, peft.LoraConfig(task_type=task_type, **options))


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def stirred(model, size=0.05):
    """A new adapter changes nothing, so this stands in for training."""
    generator = torch.Generator().manual_seed(1)
    for weight in trainable(model).values():
        weight += size * torch.randn(weight.shape, generator=generator)
    return model.eval()


def loss(model):
    return model(input_ids=TEXT, labels=TEXT).loss


def trained(model, steps=30):
    """It learns TEXT by heart."""
    optimizer = torch.optim.Adam(trainable(model).values(), lr=1e-2)
    model.train()
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()
