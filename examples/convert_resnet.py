"""Moves a pretrained ResNet-18 from PyTorch to Keras and to Flax, and compares the logits.

python examples/convert_resnet.py

The weights (45 MB) are fetched from huggingface.co, with the package huggingface_hub.
"""

from typing import Any

import keras
import numpy as np
import torch
from flax import nnx
from huggingface_hub import hf_hub_download
from torch import nn

import ckptstore

# For each stage of two blocks: channels in, channels out, and the first block's stride.
STAGES = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
CLASSES = 1000


class TorchBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(before, after, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(after))

    def forward(self, x: Any) -> Any:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class TorchResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(TorchBlock(before, after, stride), TorchBlock(after, after, 1))
            for before, after, stride in STAGES
        )
        self.fc = nn.Linear(512, CLASSES)

    def forward(self, images: Any) -> Any:
        x = self.bn1(self.conv1(images)).relu()
        x = nn.functional.max_pool2d(x, 3, 2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def keras_resnet() -> Any:
    layers = keras.layers

    def conv_and_norm(x: Any, width: int, size: int, stride: int, conv: str, norm: str) -> Any:
        # With a stride, padding="same" would pad one side only.
        x = layers.ZeroPadding2D(size // 2)(x)
        x = layers.Conv2D(width, size, stride, use_bias=False, name=conv)(x)
        return layers.BatchNormalization(epsilon=1e-5, momentum=0.9, name=norm)(x)

    def block(x: Any, width: int, stride: int, name: str) -> Any:
        y = layers.ReLU()(conv_and_norm(x, width, 3, stride, f"{name}_conv1", f"{name}_bn1"))
        y = conv_and_norm(y, width, 3, 1, f"{name}_conv2", f"{name}_bn2")
        if stride > 1:
            x = conv_and_norm(x, width, 1, stride, f"{name}_downsample_0", f"{name}_downsample_1")
        return layers.ReLU()(x + y)

    images = keras.Input((None, None, 3))
    x = layers.ReLU()(conv_and_norm(images, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for number, (_, width, stride) in enumerate(STAGES, 1):
        x = block(block(x, width, stride, f"layer{number}_0"), width, 1, f"layer{number}_1")
    return keras.Model(images, layers.Dense(CLASSES, name="fc")(layers.GlobalAvgPool2D()(x)))


def flax_conv(before: int, after: int, size: int, stride: int) -> Any:
    return nnx.Conv(
        before,
        after,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=False,
        kernel_init=nnx.initializers.zeros,
        rngs=nnx.Rngs(0),
    )


def flax_norm(width: int) -> Any:
    return nnx.BatchNorm(width, momentum=0.9, use_running_average=True, rngs=nnx.Rngs(0))


class FlaxBlock(nnx.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        self.conv1, self.bn1 = flax_conv(before, after, 3, stride), flax_norm(after)
        self.conv2, self.bn2 = flax_conv(after, after, 3, 1), flax_norm(after)
        shortcut = [flax_conv(before, after, 1, stride), flax_norm(after)] if stride > 1 else []
        self.downsample = nnx.List(shortcut)

    def __call__(self, x: Any) -> Any:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class FlaxResNet(nnx.Module):
    def __init__(self) -> None:
        self.conv1, self.bn1 = flax_conv(3, 64, 7, 2), flax_norm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.List([FlaxBlock(before, after, stride), FlaxBlock(after, after, 1)])
            for before, after, stride in STAGES
        )
        self.fc = nnx.Linear(512, CLASSES, rngs=nnx.Rngs(0))

    def __call__(self, images: Any) -> Any:
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def main() -> None:
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    original = TorchResNet().eval()
    ckptstore.transfer(weights, original)
    images = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype("float32")
    expected = original(torch.from_numpy(images)).detach().numpy()

    for name, model in [("Keras", keras_resnet()), ("Flax", FlaxResNet())]:
        # `check` runs both models, and names the first layer whose outputs part.
        print(ckptstore.transfer(original, model, check=images))
        output = model(images.transpose(0, 2, 3, 1))
        logits = keras.ops.convert_to_numpy(output) if name == "Keras" else np.asarray(output)
        error = np.abs(logits - expected).max() / np.abs(expected).max()
        print(f"{name}: the logits differ by {error:.1e} of their scale\n")


if __name__ == "__main__":
    main()
