command: [accelerate, launch, train.py]
requirements: [accelerate]
priority: 2
vram_gb: 2
