"""A tiny diffusers pipeline whose UNet is compiled, at two batch sizes."""

import sys

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

backend = sys.argv[1] if sys.argv[1:] else "inductor"
torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(8, 16),
    layers_per_block=1,
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
)
pipeline = DDIMPipeline(unet, DDIMScheduler())
pipeline.unet = torch.compile(pipeline.unet, backend=backend)
for count in 2, 3:
    images = pipeline(batch_size=count, num_inference_steps=4, output_type="np").images
    print(images.shape, images.mean())
