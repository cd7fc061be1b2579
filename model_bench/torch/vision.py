"""The built-in image classifiers. They take channels first."""

from torch import Tensor, nn

from model_bench.datasets import Shape


def small_cnn(shape: Shape, classes: int) -> nn.Module:
    (height, width, channels), layers = shape, list[nn.Module]()
    for filters in (16, 32):
        layers += [
            nn.Conv2d(channels, filters, 3, padding=1),
            nn.ReLU(),
            nn.AvgPool2d(2, ceil_mode=True),
        ]
        height, width, channels = -(-height // 2), -(-width // 2), filters
    dense = nn.Linear(height * width * channels, 128)
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU(), nn.Linear(128, classes))


def deep_mlp(shape: Shape, classes: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in [shape[0] * shape[1] * shape[2], *[256] * 7]:
        dense = nn.Linear(inputs, 256)
        nn.init.kaiming_normal_(dense.weight)
        layers += [dense, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, classes))


def resnet50(shape: Shape, classes: int) -> nn.Module:
    """Return ResNet-50 with the stride in the 3x3 convolution, as in torchvision."""
    stem = nn.Sequential(
        *_conv_and_norm(shape[2], 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    )
    channels, blocks = 64, []
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            blocks.append(_Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]
    return nn.Sequential(stem, *blocks, *head)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_conv_and_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_conv_and_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_and_norm(width, 4 * width, 1),
        )
        projection = [] if inputs == 4 * width else _conv_and_norm(inputs, 4 * width, 1, stride)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, images: Tensor) -> Tensor:
        residual: Tensor = self.residual(images)
        return residual.add_(self.shortcut(images)).relu_()


def _conv_and_norm(inputs: int, outputs: int, side: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return [convolution, nn.BatchNorm2d(outputs)]
