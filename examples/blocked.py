"""Trains ResNet-18 on `to_mkldnn()` tensors, which stay in oneDNN's layouts from end to end.

Needs torchvision. ONEDNN_VERBOSE=1 shows oneDNN's batch norm in both directions.
"""

import torch
import torchvision

import mkldnn_bn


def main() -> None:
    mkldnn_bn.enable()
    torch.manual_seed(0)
    # Fused layers run on the simd engine, since oneDNN's fused ReLU turns NaN into 0.
    model = mkldnn_bn.convert(torchvision.models.resnet18(num_classes=4), fuse=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(16, 3, 64, 64), torch.arange(16) % 4
    for step in range(8):
        logits = model(images.to_mkldnn()).to_dense()
        loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
