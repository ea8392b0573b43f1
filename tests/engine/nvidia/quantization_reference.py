"""What wint8 and wint4 stand for, in NumPy."""

import numpy as np


def dequantised(matrix, name):
    width = {"wint8": 128, "wint4": 64}[name]
    groups = np.split(np.asarray(matrix, np.float32), range(width, matrix.shape[1], width), axis=1)
    return np.hstack([(_eight if name == "wint8" else _four)(group) for group in groups])


def _eight(x):
    scale = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    return np.floor(x / np.where(scale, scale, 1) + 0.5) * scale


def _four(x):
    """The extreme goes near -8 in one of six ways; the scale is then the least-squares one."""
    extreme = np.where(x.max(axis=1) > -x.min(axis=1), x.max(axis=1), x.min(axis=1))[:, None]
    ways = np.float32(-7) - np.float32(0.4) * np.arange(6, dtype=np.float32)[:, None, None]
    codes = np.floor(x / np.where(extreme, extreme, 1) * ways + 0.5).clip(-8, 7).astype(float)
    fitted = codes * (codes * x).sum(axis=2, keepdims=True) / (codes**2).sum(axis=2, keepdims=True).clip(min=1)
    return fitted[((fitted - x) ** 2).sum(axis=2).argmin(axis=0), np.arange(len(x))]
