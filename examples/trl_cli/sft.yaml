# TRL's own configuration, for `trl sft --config sft.yaml`. Nothing here knows of Cumulus.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: sums
output_dir: tuned
use_peft: true
lora_r: 8
learning_rate: 1.0e-3
per_device_train_batch_size: 4
num_train_epochs: 2
bf16: false
logging_steps: 1
save_strategy: "no"
disable_tqdm: true
