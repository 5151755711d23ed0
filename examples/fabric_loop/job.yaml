script: train.py
priority: 2
vram_gb: 2
