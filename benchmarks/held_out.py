"""Further models, on which nothing in lowtide was tuned. Their weights are random."""

import torch
import torch.nn.functional as F
from workloads import Workload


def _classifier(model: torch.nn.Module, blocks: list[torch.nn.Module], side: int) -> Workload:
    images, labels = torch.randn(8, 3, side, side), torch.randint(1000, (8,))
    return Workload(model.train(), lambda: F.cross_entropy(model(images), labels), blocks)


def vit() -> Workload:
    import timm

    model = timm.create_model("vit_tiny_patch16_224")
    return _classifier(model, list(model.blocks), 224)


def convnext() -> Workload:
    import timm

    model = timm.create_model("convnext_pico")
    return _classifier(model, [block for stage in model.stages for block in stage.blocks], 192)


def efficientnet() -> Workload:
    import timm

    model = timm.create_model("efficientnet_b0")
    return _classifier(model, [block for stage in model.blocks for block in stage], 128)


def t5() -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=2048, d_model=256, d_ff=1024, num_layers=4, num_heads=4, decoder_start_token_id=0
    )
    model = T5ForConditionalGeneration(config).train()
    ids, labels = torch.randint(2048, (4, 256)), torch.randint(2048, (4, 192))
    blocks = [*model.encoder.block, *model.decoder.block]
    return Workload(model, lambda: model(ids, labels=labels, use_cache=False).loss, blocks)


def mixtral() -> Workload:
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    model = MixtralForCausalLM(config).train()
    ids = torch.randint(2048, (6, 256))
    return Workload(
        model, lambda: model(ids, labels=ids, use_cache=False).loss, list(model.model.layers)
    )


def unet() -> Workload:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(32, 64, 96),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    ).train()
    images, noise, times = torch.randn(4, 3, 64, 64), torch.randn(4, 3, 64, 64), torch.arange(4)
    stages = [*model.down_blocks, model.mid_block, *model.up_blocks]
    blocks = [block for stage in stages for block in stage.resnets]
    return Workload(model, lambda: F.mse_loss(model(images, times).sample, noise), blocks)


HELD_OUT = {f.__name__: f for f in (vit, convnext, efficientnet, t5, mixtral, unet)}
