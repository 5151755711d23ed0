# Submit it from this folder: base_model is the folder that holds the UNet's configuration.
script: train.py
name: unet-lora
requirements: [diffusers, peft]
priority: 2
model_architecture:
  base_model: ./unet
  lora_rank: 4
training_config:
  batch_size: 4
  image_size: 64
  precision: fp32
