"""Pipelines that diffusers builds: a denoiser, with its text encoders and its VAE."""
