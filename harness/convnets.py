"""The other networks of the paper's Table 5, each with the sites that get pre-dropout.

The paper does not say which CIFAR form of AlexNet and VGG-16 it used. These are reconstructions
with 5 + 3 and 13 + 3 weight layers, and BatchNorm so that the common recipe converges.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from densenet import classifier, composite, initialise

type Network = tuple[nn.Module, list[str]]  # a model, and its sites for `add_pre_dropout`


def conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def chain(stages: list[list[int]], kernels: list[int], width: int, num_classes: int) -> Network:
    """Convolutions with a pool after each stage. The sites are all conv inputs but the image."""
    layers: list[nn.Module] = []
    for stage, kernel in zip(stages, kernels, strict=True):
        for outputs in stage:
            layers += [*conv_norm(width, outputs, kernel), nn.ReLU(inplace=True)]
            width = outputs
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    layers += [*classifier(width, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(512, num_classes)).apply(initialise)
    convs = [name for name, layer in model.named_children() if isinstance(layer, nn.Conv2d)]
    return model, convs[1:]


def alexnet(num_classes: int = 10, in_channels: int = 3) -> Network:
    return chain([[64], [192], [384, 256, 256]], [5, 5, 3], in_channels, num_classes)


def vgg16(num_classes: int = 10, in_channels: int = 3) -> Network:
    stages = [[64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3]
    return chain(stages, [3] * 5, in_channels, num_classes)


class BasicUnit(nn.Module):
    """ResNet v1. Where the shape changes, the shortcut subsamples and pads with zeros."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, self.extra = stride, outputs - inputs
        self.branch = nn.Sequential(
            *conv_norm(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *conv_norm(outputs, outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x[:, :, :: self.stride, :: self.stride]
        if self.extra:
            shortcut = F.pad(shortcut, (0, 0, 0, 0, 0, self.extra))
        return (self.branch(x) + shortcut).relu_()


class BottleneckUnit(nn.Module):
    """ResNet v2. Where the shape changes, both paths share the first BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        layers = [
            *composite(inputs, narrow, 1, stride),
            *composite(narrow, narrow, 3),
            *composite(narrow, outputs, 1),
        ]
        shared = 0 if inputs == outputs else 2
        self.shared = nn.Sequential(*layers[:shared])
        self.branch = nn.Sequential(*layers[shared:])
        self.shortcut: nn.Module = nn.Identity()
        if shared:
            self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.shared(x)
        return self.branch(x) + self.shortcut(x)


def resnet(
    stem: list[nn.Module], unit: type[nn.Module], widths: list[int], head: list[nn.Module]
) -> Network:
    """Three stages of 18 units. The sites are the inputs of the branches, never a shortcut."""
    units: list[nn.Module] = []
    inputs = 16
    for outputs, stride in zip(widths, [1, 2, 2], strict=True):
        units.append(unit(inputs, outputs, stride))
        units += [unit(outputs, outputs, 1) for _ in range(17)]
        inputs = outputs
    model = nn.Sequential(*stem, *units, *head).apply(initialise)
    return model, [name for name, _ in model.named_modules() if name.endswith(".branch.0")]


def resnet110(num_classes: int = 10, in_channels: int = 3) -> Network:
    stem = [*conv_norm(in_channels, 16), nn.ReLU()]
    return resnet(stem, BasicUnit, [16, 32, 64], classifier(64, num_classes))


def resnet164(num_classes: int = 10, in_channels: int = 3) -> Network:
    head = [nn.BatchNorm2d(256), nn.ReLU(), *classifier(256, num_classes)]
    conv, _ = conv_norm(in_channels, 16)  # the first unit brings its own BatchNorm
    return resnet([conv], BottleneckUnit, [64, 128, 256], head)


CONVNETS = {"alexnet": alexnet, "vgg-16": vgg16, "resnet-110": resnet110, "resnet-164": resnet164}
