"""The time from the command to a good ResNet-50, against the tutorial loop. It takes two hours."""

import json
import time
from pathlib import Path

from benchmarks.harness import Options, fresh, start

TARGET, EPOCHS = 0.9, 8
RECIPE = (
    "experiment=trashnet model=timm model.name=resnet50 optimizer.lr=auto "
    f"optimizer.layer_decay=0.7 trainer.epochs={EPOCHS} memory.keep_freed=true"
)


def report(name: str, began: float, accuracy: float) -> None:
    print(f"  {name}: {accuracy:.1%} on val after {(time.time() - began) / 60:.1f} min", flush=True)


def ours(root: Path, folder: Path) -> None:
    began, job, seen = time.time(), start("train", f"{RECIPE} data.root={root}", folder), 0
    while job.poll() is None:
        time.sleep(1)
        log = folder / "metrics.jsonl"
        rows = map(json.loads, log.read_text().split("\n")[:-1] if log.exists() else [])
        for row in [row for row in rows if row["split"] == "val"][seen:]:
            report("leanloop", began, row["accuracy"])
            seen += 1
    if job.returncode:
        raise RuntimeError(folder.with_suffix(".log").read_text())
    summary = json.loads((folder / "summary.json").read_text())
    print(f"  leanloop: { ({k: v for k, v in summary.items() if k.endswith('_accuracy')}) }")


def tutorial(root: Path, began: float) -> None:
    """It stops at the target, since its rate is constant and so owes nothing to its length."""
    import timm
    import torch
    from torch.utils.data import DataLoader
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    torch.manual_seed(0)
    tensor = [T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    random = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *tensor])
    train = ImageFolder(root / "train", random)
    val = ImageFolder(root / "val", T.Compose([T.Resize(256), T.CenterCrop(224), *tensor]))
    model = timm.create_model("resnet50", pretrained=True, num_classes=len(train.classes))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(EPOCHS):
        model.train()
        for images, labels in DataLoader(train, 32, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            batches = DataLoader(val, 32, num_workers=2)
            right = sum((model(images).argmax(1) == labels).sum() for images, labels in batches)
        report("the tutorial loop", began, accuracy := float(right) / len(val))
        if accuracy >= TARGET:
            return


def run(options: Options) -> None:
    if not options.data:
        print("This needs --data with train and val folders, such as TrashNet's.")
        return
    ours(options.data, options.scratch / "run")
    fresh(tutorial, options.data, time.time())
