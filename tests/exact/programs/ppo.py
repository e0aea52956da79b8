"""On-policy RL: a clipped policy gradient on a vector of CartPoles, with rollout buffers that are reused."""

import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from stepkeeper import Pickled, Run  # pasted over: from stepkeeper import Run

horizon, num_envs = 6, 2
np.random.seed(6)
torch.manual_seed(6)
envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1") for _ in range(num_envs)])
actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=0.01)
obs = torch.zeros(horizon, num_envs, 4)
next_obs = torch.tensor(envs.reset(seed=6)[0])
global_step = 0

state = {"actor": actor, "critic": critic, "optimizer": optimizer}
state["envs"] = Pickled(envs)  # pasted
with Run(sys.argv[1], state) as run:
    run.carry("global_step")  # pasted
    for _ in run.steps(9):
        actions, logprobs, returns, alive = torch.zeros(4, horizon, num_envs)
        with torch.no_grad():
            for t in range(horizon):
                global_step += num_envs
                obs[t] = next_obs
                policy = Categorical(logits=actor(next_obs))
                action = policy.sample()
                actions[t], logprobs[t] = action, policy.log_prob(action)
                observation, reward, terminated, truncated, _info = envs.step(action.numpy())
                returns[t], alive[t] = torch.tensor(reward), torch.tensor(~(terminated | truncated))
                next_obs = torch.tensor(observation)
            future = critic(next_obs).squeeze(-1)
            for t in reversed(range(horizon)):
                future = returns[t] = returns[t] + 0.99 * alive[t] * future
        for rows in np.random.permutation(horizon).reshape(2, -1):
            error = returns[rows] - critic(obs[rows]).squeeze(-1)
            ratio = (Categorical(logits=actor(obs[rows])).log_prob(actions[rows]) - logprobs[rows]).exp()
            gain = torch.min(ratio * error.detach(), ratio.clamp(0.8, 1.2) * error.detach())
            optimizer.zero_grad()
            (0.5 * error.square() - gain).mean().backward()
            optimizer.step()

envs.close()
result = [[p.tolist() for net in (actor, critic) for p in net.parameters()], global_step]
