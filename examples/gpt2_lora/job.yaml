script: train.py
name: distilgpt2-lora
requirements: [transformers, peft]
workload_type: finetuning
priority: 2
model_architecture:
  base_model: distilgpt2
  lora_rank: 8
training_config:
  batch_size: 2
  sequence_length: 16
  precision: fp32
