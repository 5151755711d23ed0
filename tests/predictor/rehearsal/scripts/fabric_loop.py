import lightning
import mlp
import torch

fabric = lightning.Fabric(precision="bf16-true")
fabric.launch()
network = mlp.network()
network = fabric.setup_module(network)
optimizer = fabric.setup_optimizers(torch.optim.AdamW(network.parameters()))
for batch in fabric.setup_dataloaders(mlp.loader()):
    fabric.backward(network(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
