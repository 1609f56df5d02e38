"""Trains in many ways while another thread takes censuses. It must neither crash nor hang."""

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


def walk(starts):
    while time.monotonic() < END:
        time.sleep(random.random() / 1000)
        with suppress(InBackward), paused(), closing(Census(starts())) as census:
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
            return


def change_graphs():
    weight = torch.ones(4, requires_grad=True)
    while time.monotonic() < END:
        HELD[0] = whole = Doubled.apply(weight.exp()).sin()
        HELD[1] = view = whole[:2]
        whole.mul_(weight)
        view.add_(1)
        whole.mul_(weight)
        view.sum()  # which rebuilds the view's graph, on a line that changes nothing in place
        HELD[0] = whole = Doubled.apply(weight.exp()).sin()
        time.sleep(0)
        whole.detach_()


def change_graphs_in_a_thread():
    (thread := threading.Thread(target=change_graphs)).start()
    while thread.is_alive():
        time.sleep(0.0002)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(120, exit=True)
    sys.setswitchinterval(1e-5)
    END, HELD = 0, [None, None]
    train()  # the first step imports much
    for work in (train, change_graphs, change_graphs_in_a_thread):
        END, WALKS = time.monotonic() + float(sys.argv[1]), []
        starts = roots.own_roots if work is train else lambda: [roots.Root("", HELD, "", 1, "")]
        (walker := threading.Thread(target=walk, args=[starts])).start()
        work()
        walker.join()
        print(len(WALKS))
