"""Trains in many ways while another thread takes one census after another. It must not crash."""

import faulthandler
import random
import sys
import threading
import time
from contextlib import closing, suppress

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from leanloop.memory.leaks import roots
from leanloop.memory.leaks.census import Census
from leanloop.memory.leaks.threads import InBackward, paused


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient + 0 * ctx.saved_tensors[0]


def walk():
    while time.monotonic() < END:
        time.sleep(random.random() / 1000)
        with suppress(InBackward), paused(), closing(Census(roots.own_roots())) as census:
            census.take()
            WALKS.append(None)


def train():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step, images in enumerate(DataLoader(torch.rand(10**5, 3, 4, 4), 2, num_workers=1)):
        maps = checkpoint(model, images, use_reentrant=False) if step % 2 else model(images)
        maps = Doubled.apply(maps)
        maps[:, :2] += 1
        loss = torch.cat([maps, maps.exp()]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.detach_()
        images.data = images.clone()
        images.resize_(1000).set_(torch.ones(9))
        model.double().float()
        if time.monotonic() > END:
            break
    return step


if __name__ == "__main__":
    faulthandler.enable()
    sys.setswitchinterval(1e-4)
    END = 0
    train()  # the first step imports much
    END, WALKS = time.monotonic() + float(sys.argv[1]), []
    (walker := threading.Thread(target=walk)).start()
    print(train(), len(WALKS))
    walker.join()
