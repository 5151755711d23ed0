command: [trl, sft, --config, sft.yaml]
priority: 2
vram_gb: 4
