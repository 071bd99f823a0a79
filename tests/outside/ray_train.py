"""`python ray_train.py MODEL FOLDER` quantizes into FOLDER/out on two Ray Train workers. It needs bitpress too."""

import os
import sys

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import bitpress

model, folder = sys.argv[1:]


def work():
    bitpress.quantize(model, f"{folder}/out", data=[[3 + row * n % 250 for n in range(64)] for row in range(1, 9)])


ray.init(address="local", num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
TorchTrainer(work, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=folder)).fit()
