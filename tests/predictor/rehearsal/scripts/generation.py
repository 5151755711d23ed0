import tiny
import torch

model = tiny.llama().to("cuda", torch.bfloat16).eval()
prompts = torch.randint(3, 4096, (16, 500), device="cuda")
print(model.generate(prompts, do_sample=True, min_new_tokens=12, max_new_tokens=12).shape)
