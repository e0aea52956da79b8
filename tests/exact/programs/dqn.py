"""Off-policy RL: Q-learning with a replay buffer of its own and a target network that lags behind."""

import copy
import random
import sys
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from stepkeeper import Pickled, Run  # pasted over: from stepkeeper import Run


class ReplayBuffer:
    def __init__(self, capacity):
        self.memory = deque(maxlen=capacity)

    def push(self, *transition):
        self.memory.append(transition)

    def sample(self, count):
        columns = zip(*random.sample(self.memory, count), strict=True)
        return [torch.tensor(np.array(column)) for column in columns]


random.seed(7)
torch.manual_seed(7)
env = gym.make("CartPole-v1", max_episode_steps=5)
env.action_space.seed(7)
q_net = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 2))
target_net = copy.deepcopy(q_net)
optimizer = torch.optim.Adam(q_net.parameters(), lr=0.01)
buffer = ReplayBuffer(8)
obs, _ = env.reset(seed=7)

state = {"q_net": q_net, "optimizer": optimizer}
state.update(target_net=target_net, env=Pickled(env), buffer=Pickled(buffer))  # pasted
with Run(sys.argv[1], state) as run:
    for step in run.steps(12):
        explore = random.random() < max(0.3, 1 - step / 12)
        action = int(env.action_space.sample() if explore else q_net(torch.tensor(obs)).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.push(obs, action, reward, next_obs, terminated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step >= 2:
            s, a, r, s_next, done = buffer.sample(3)
            with torch.no_grad():
                target = r.float() + 0.99 * target_net(s_next).amax(1) * ~done
            loss = nn.functional.smooth_l1_loss(q_net(s).gather(1, a[:, None]).squeeze(1), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step % 4 == 3:
            target_net.load_state_dict(q_net.state_dict())

result = [p.tolist() for net in (q_net, target_net) for p in net.parameters()]
