"""Trains LoRA adapters on a text-conditioned UNet, and resumes by step.

The UNet is tiny and the latents are random. For SDXL, load its UNet with `from_pretrained` and encode real images.
"""

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from cumulus import CumulusJob

STEPS = 6
SAVE_EVERY = 2

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
unet = UNet2DConditionModel(
    block_out_channels=(16, 32),
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    layers_per_block=1,
    cross_attention_dim=16,
    norm_num_groups=8,
)
unet.enable_gradient_checkpointing()
unet = get_peft_model(unet, LoraConfig(r=4, target_modules=["to_q", "to_v"])).to(device)
optimizer = torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad], lr=1e-3)
noising = DDPMScheduler()
latents, caption = torch.randn(1, 4, 8, 8, device=device), torch.randn(1, 6, 16, device=device)

with CumulusJob() as job:
    if job.is_resumed:
        set_peft_model_state_dict(unet, job.checkpoint["adapters"])
        optimizer.load_state_dict(job.checkpoint["moments"])

    for step in range(job.checkpoint.get("steps_done", 0) + 1, STEPS + 1):
        torch.manual_seed(step)
        noise = torch.randn_like(latents)
        time = torch.randint(noising.config.num_train_timesteps, (1,), device=device)
        guess = unet(noising.add_noise(latents, noise, time), time, caption).sample
        loss = torch.nn.functional.mse_loss(guess, noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            # Only the adapters: `unet.state_dict()` would copy the frozen weights as well, gigabytes for SDXL.
            adapters = get_peft_model_state_dict(unet)
            job.state = {"steps_done": step, "adapters": adapters, "moments": optimizer.state_dict()}
            print(f"step {step}: loss {loss.item():.4f}")

    unet.save_pretrained("trained")
    job.artifacts.upload_directory("trained", "adapters")
