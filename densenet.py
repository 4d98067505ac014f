"""DenseNet and DenseNet-BC for small images, with standard dropout or pre-dropout."""

import torch
from torch import Tensor, nn

from dropout import ARMS, Scheme, SourceDropout, check_choice, consumer_dropout


def composite(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    """The paper's composite function: BatchNorm, ReLU, convolution."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv]


def dense_layer(inputs: int, k: int, bottleneck: bool) -> nn.Sequential:
    if bottleneck:
        return nn.Sequential(*composite(inputs, 4 * k, 1), *composite(4 * k, k, 3))
    return nn.Sequential(*composite(inputs, k, 3))


def mask_before(j: int, widths: list[int], scheme: Scheme | None) -> nn.Module:
    if scheme and scheme.location == "pre":
        return consumer_dropout(j, widths, scheme)
    return nn.Identity()


def mask_after(k: int, scheme: Scheme | None) -> nn.Module:
    if scheme and scheme.location == "standard":
        return SourceDropout([k], [scheme.min_survival], scheme.granularity)
    return nn.Identity()


class DenseBlock(nn.Module):
    """n layers L_j, each of which reads all earlier sources X_i and adds k channels.

    standard dropout:  X_j = Θ_j ⊙ L_j([X_0, ..., X_j-1])
    pre-dropout:       X_j = L_j([Θ_0,j ⊙ X_0, ..., Θ_j-1,j ⊙ X_j-1])

    Standard dropout stores a source with its holes, so every later layer misses the same
    features. Pre-dropout stores it whole, and each consumer j draws a mask of its own.
    """

    def __init__(self, inputs: int, n: int, k: int, bottleneck: bool, scheme: Scheme | None):
        super().__init__()
        widths = [inputs] + [k] * n  # of sources 0..n
        self.layers = nn.ModuleList()
        self.pre_dropouts = nn.ModuleList()
        self.standard_dropouts = nn.ModuleList()
        for j in range(1, n + 1):
            self.layers.append(dense_layer(sum(widths[:j]), k, bottleneck))
            self.pre_dropouts.append(mask_before(j, widths, scheme))
            self.standard_dropouts.append(mask_after(k, scheme))
        self.output_dropout = mask_before(n + 1, widths, scheme)

    def forward(self, x: Tensor) -> Tensor:
        sources = x  # [X_0]
        steps = zip(self.pre_dropouts, self.layers, self.standard_dropouts, strict=True)
        for pre_dropout, layer, standard_dropout in steps:  # j = 1..n
            x = pre_dropout(sources)  # [Θ_0,j ⊙ X_0, ..., Θ_j-1,j ⊙ X_j-1]
            x = layer(x)  # L_j, of shape (N, k, H, W)
            x = standard_dropout(x)  # Θ_j ⊙
            sources = torch.cat([sources, x], dim=1)  # [X_0, ..., X_j]
        return self.output_dropout(sources)  # consumer n + 1, of shape (N, inputs + n k, H, W)


class DenseNet(nn.Module):
    """A stem, then three dense blocks. A transition follows the first two, and the head the last.

    `dropout` is "none", "standard", "specialized" or a `Scheme`. It adds no parameters.
    """

    def __init__(
        self,
        depth: int = 100,
        growth_rate: int = 12,
        bottleneck: bool = True,
        num_classes: int = 10,
        dropout: str | Scheme | None = "specialized",
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        if isinstance(dropout, str):
            check_choice("dropout", dropout, ARMS)
        scheme = ARMS[dropout] if isinstance(dropout, str) else dropout
        n = layers_per_block(depth, bottleneck)
        k = growth_rate
        width = 2 * k if bottleneck else 16
        self.stem = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
        self.blocks = nn.ModuleList()
        self.exits = nn.ModuleList()  # what follows each block; checkpoints use this name
        for number in 1, 2, 3:
            self.blocks.append(DenseBlock(width, n, k, bottleneck, scheme))
            width += n * k
            if number < 3:
                narrow = width // 2 if bottleneck else width
                transition = nn.Sequential(*composite(width, narrow, 1), nn.AvgPool2d(2))
                self.exits.append(transition)
                width = narrow
        head = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), *classifier(width, num_classes))
        self.exits.append(head)
        self.apply(initialise)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for block, transition_or_head in zip(self.blocks, self.exits, strict=True):
            x = block(x)
            x = transition_or_head(x)
        return x  # (N, num_classes) logits


def classifier(width: int, num_classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)]


def layers_per_block(depth: int, bottleneck: bool) -> int:
    """Depth counts weight layers: those in the blocks, the stem, two transitions and the head."""
    step = 6 if bottleneck else 3
    n, rest = divmod(depth - 4, step)
    if n < 1 or rest:
        below = max(n, 1) * step + 4
        raise ValueError(f"depth must be {step}n + 4, not {depth}: try {below} or {below + step}")
    return n


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, mode="fan_out")  # std = sqrt(2 / fan_out)
    elif isinstance(module, nn.Linear):
        nn.init.zeros_(module.bias)
