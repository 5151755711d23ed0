script: train.py
requirements: [transformers, accelerate]
priority: 2
vram_gb: 2
