"""Saves the logits that mlx-lm gives: FOLDER IDS.npy OUT.npy."""

import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

model, _ = load_model(Path(sys.argv[1]))
model.set_dtype(mx.float32)
np.save(sys.argv[3], np.array(model(mx.array(np.load(sys.argv[2])))))
