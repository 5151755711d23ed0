"""Trains LoRA adapters on a small diffusers UNet, under Lightning.

The UNet starts from random weights and its latents are random. For real work, use `from_pretrained` and encoded images.
"""

import lightning
import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig
from torch.utils.data import DataLoader, TensorDataset

from lightning_cumulus import CumulusCallback


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.schedule = DDPMScheduler()
        self.unet = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config("unet/config.json"))
        self.unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))

    def training_step(self, batch, index):
        latents, captions = batch
        # No seeding for each step: the callback restores the random state, and the place in the shuffled data.
        noise = torch.randn_like(latents)
        times = torch.randint(len(self.schedule), (len(latents),), device=self.device)
        guess = self.unet(self.schedule.add_noise(latents, noise, times), times, captions).sample
        error = (guess - noise).square().mean()
        self.log("noise_error", error)
        print(f"step {self.global_step}: error {error.item():.6f}")
        return error

    def configure_optimizers(self):
        return torch.optim.AdamW(filter(lambda weight: weight.requires_grad, self.unet.parameters()), lr=0.01)


lightning.seed_everything(0)
denoiser = Denoiser()
pairs = TensorDataset(torch.randn(12, 4, 8, 8), torch.randn(12, 6, 32))
quietly = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(max_steps=9, devices=1, log_every_n_steps=1, callbacks=[CumulusCallback()], **quietly)
trainer.fit(denoiser, DataLoader(pairs, batch_size=4, shuffle=True))
denoiser.unet.save_lora_adapter("adapters")
