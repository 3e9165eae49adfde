"""A small model of every kind that we run. A new back end adds a line to `KINDS`."""

import timm
from torch import nn

from metarank_core import from_module
from metarank_core.zoo.resolve import default_zoo, resolve_models
from tests.zoo.support import tiny_transformer

NORMAL = {"mean": (0.5, 0.5, 0.5), "std": (0.2, 0.2, 0.2)}


def tiny_timm(name, **options):
    return from_module(timm.create_model(name, **options), size=64)


def plain(*head):
    blocks = [nn.Sequential(nn.Conv2d(*widths, 3, 2), nn.ReLU()) for widths in ((3, 8), (8, 12), (12, 16))]
    return from_module(nn.Sequential(*blocks, *head), size=64, **NORMAL)


def saved(kind, folder):
    return resolve_models([tiny_transformer(kind, folder)])[0]


KINDS = {
    "timm by name": lambda _: default_zoo()["mobilenetv3_small_100.lamb_in1k"].seeing("whole", 64),
    "timm without a head": lambda _: tiny_timm("test_vit", img_size=64, num_classes=0),
    "timm with a deep head": lambda _: tiny_timm("caformer_s18"),
    "timm with two tokens": lambda _: tiny_timm("deit_tiny_distilled_patch16_224", img_size=64, depth=2),
    "timm with two normed heads": lambda _: tiny_timm("levit_128s", img_size=64, depth=[1, 1, 1]),
    "timm with a convolution as its head": lambda _: tiny_timm("dla46x_c"),
    "plain": lambda _: plain(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    "plain without a head": lambda _: plain(),
    "Transformers ResNet": lambda folder: saved("resnet", folder),
    "Transformers ViT": lambda folder: saved("vit", folder),
    "Transformers DINOv2 without a head": lambda folder: saved("dinov2", folder),
    "Transformers CLIP without a head": lambda folder: saved("clip", folder),
    "Transformers SigLIP without a head": lambda folder: saved("siglip", folder),
}
