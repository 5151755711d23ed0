import accelerate
import diffusers
import torch

accelerator = accelerate.Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
blocks = {
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
}
unet = diffusers.UNet2DConditionModel(
    block_out_channels=[64, 128], cross_attention_dim=64, layers_per_block=1, **blocks
)
vae = diffusers.AutoencoderKL().requires_grad_(False).to(accelerator.device, torch.float16)
schedule = diffusers.DDPMScheduler()
images = torch.utils.data.DataLoader(torch.zeros(1, 3, 64, 64).expand(10_000, -1, -1, -1), batch_size=8)
unet, optimizer, images = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()), images)
for batch in images:
    with accelerator.accumulate(unet):
        latents = vae.encode(batch.half()).latent_dist.sample()
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(batch),), device=batch.device)
        prompts = torch.zeros(len(batch), 77, 64, device=batch.device)
        predicted = unet(schedule.add_noise(latents, noise, times), times, prompts).sample
        loss = torch.nn.functional.mse_loss(predicted, noise.float())
        print(accelerator.gather(loss.repeat(len(batch))).mean().item())
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
