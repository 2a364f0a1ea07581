"""A driver that trains on an actor for each node. The job ends soon after it has lost one and got one back."""

import sys
import time

import numpy as np
import ray
import torch

import aiocoll
from aiocoll.torch import average_gradients

SIZE, STEPS_AFTER = 3, 20


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def batch(step):
    return torch.from_numpy(np.random.default_rng(step).normal(size=(25, 9)))


def backward(model, examples):
    (model(examples[:, :8])[:, 0] - examples[:, 0] * examples[:, 1] - examples[:, 8]).square().mean().backward()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


@ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)
class Trainer:
    def train(self):
        model, optimizer = new_model()
        state = {"model": model, "optimizer": optimizer, "sizes": []}  # each size that it has had, and from which step
        with aiocoll.elastic(state, start_size=SIZE, peer_timeout=5) as job, average_gradients(job, model) as gradients:
            for step in job.steps():
                with step as group:
                    backward(model, step.share(batch(step.number)))
                    gradients.wait()
                    time.sleep(0.02)
                if step.committed:
                    optimizer.step()
                    optimizer.zero_grad()
                    if not (sizes := state["sizes"]) or sizes[-1][0] != group.size:
                        sizes.append((group.size, step.number))
                    if step.number == sizes[-1][1] + STEPS_AFTER:
                        print(f"stepping with {group.size}")
                        if len(sizes) > 1 and group.size == SIZE:
                            break
        return ray.util.get_node_ip_address(), job.step, state["sizes"], weights(model)


def train_alone(steps):
    model, optimizer = new_model()
    for step in range(steps):
        backward(model, batch(step))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


ray.init()
trainers = [Trainer.remote() for _ in range(SIZE)]
for node, steps, sizes, trained in sorted(ray.get([trainer.train.remote() for trainer in trainers])):
    difference, last_step = (abs(trained - train_alone(count)).max() for count in (steps, steps - 1))
    print(f"{node} ended at step {steps}, after sizes {sizes}: {difference:.1e} from one process's weights")
    if not difference < 1e-9 < 1e-5 < last_step:
        sys.exit("the weights differ, or a lost step would not show")
