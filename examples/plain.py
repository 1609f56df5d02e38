"""An ordinary PyTorch script, which knows nothing of leanloop: python examples/plain.py

docs/library.md puts a `leanloop.Run` around its loop, and experiment/plain.yaml trains its parts.
"""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class Stripes(Dataset):
    """Noisy grey squares with a bright row, column or diagonal."""

    classes = ("row", "column", "diagonal")

    def __init__(self, part: str) -> None:
        self.part = part
        self.targets = [n % 3 for n in range(300 if part == "train" else 60)]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = 0.3 * torch.randn(12, 12), self.targets[index]
        line = random.randrange(12)
        (image[line], image[:, line], image.diagonal())[label].add_(1)
        return image[None], label


class Net(nn.Module):
    def __init__(self, num_classes: int, width: int = 8) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, width, 5)
        self.dropout = nn.Dropout(0.1)
        self.out = nn.Linear(4 * width, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(F.relu(self.conv(x)), 4)
        return self.out(self.dropout(x.view(x.size(0), -1)))


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    loader, model = DataLoader(Stripes("train"), 32, shuffle=True), Net(3, width=16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 6 * len(loader))
    for epoch in range(6):
        for images, labels in loader:
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        print(f"Epoch {epoch}: loss {loss.item():.3f}")
