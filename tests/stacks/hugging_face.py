"""Trainer with LoRA, accumulation and evaluation; then accelerate, diffusers and GradScaler."""

import tempfile

import torch
from accelerate import Accelerator
from common import report
from diffusers import UNet2DModel
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def trainer(name, words=64, layers=6, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=words, num_hidden_layers=layers, **sizes))
    model = get_peft_model(model, LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
    rows = [{"input_ids": it, "labels": it} for it in torch.randint(64, (24, 128))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            eval_strategy="steps",
            per_device_eval_batch_size=1,
            eval_steps=2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            **options,
        )
        report(
            name, Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2]).train, model
        )


def diffusion():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model = UNet2DModel(32, block_out_channels=(16, 16), norm_num_groups=4, **blocks)
    accelerator, scaler = Accelerator(cpu=True), torch.amp.GradScaler("cpu")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def train():
        for noise in torch.randn(3, 4, 3, 32, 32):
            loss = torch.nn.functional.mse_loss(model(noise, 5).sample, noise)
            accelerator.backward(scaler.scale(loss))
            scaler.step(optimizer.optimizer), scaler.update(), optimizer.zero_grad()

    report("diffusers", train, model)


trainer("Trainer")
trainer("Trainer, checkpointed", gradient_checkpointing=True)
trainer("Trainer, tiled", words=4001, layers=1, bf16=True, label_smoothing_factor=0.1)
diffusion()
