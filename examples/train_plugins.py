"""A model, an optimizer and a schedule of your own, for `imports: [examples/train_plugins.py]`.

A function's parameters are the keys that its section then takes, and are checked by their hints:

    model: {name: lora, base: HuggingFaceTB/SmolLM2-135M-Instruct, rank: 16}
    optimizer: {name: rmsprop, lr: 1e-3, alpha: 0.9}
    schedule: {name: plateau, decay_share: 0.1}
"""

import peft
import torch
from transformers import AutoModelForCausalLM

from varlen.train import models, optimizers, schedules


@models.register("lora")
def lora(base: str, rank: int = 8):
    adapters = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), adapters)


optimizers.register("rmsprop")(torch.optim.RMSprop)


@schedules.register("plateau")
def plateau(step: int, steps: int, decay_share: float = 0.2) -> float:
    return min(1.0, (steps - step) / (decay_share * steps))
