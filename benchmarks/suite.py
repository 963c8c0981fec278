"""The benchmark networks, and the folder that holds their ONNX files."""

from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

FOLDER = user_cache_path("convopt") / "suite"


@dataclass(frozen=True)
class Network:
    """One network of the suite; `source` is its name in `library`."""

    name: str
    library: str
    source: str
    pretrained: bool = False
    size: int = 224

    @property
    def path(self) -> Path:
        return FOLDER / f"{self.name}.onnx"


SUITE = (
    Network("mobilenet_v1", "timm", "mobilenetv1_100"),
    Network("mobilenet_v2", "timm", "mobilenetv2_100.ra_in1k", pretrained=True),
    Network("mobilenet_v3_large", "timm", "mobilenetv3_large_100.ra_in1k", pretrained=True),
    Network("mobilenet_v3_small", "timm", "mobilenetv3_small_100.lamb_in1k", pretrained=True),
    Network("mobilenet_v4_small", "timm", "mobilenetv4_conv_small"),
    Network("efficientnet_b0", "timm", "efficientnet_b0.ra_in1k", pretrained=True),
    Network("shufflenet_v2", "torchvision", "shufflenet_v2_x1_0"),
    Network("xception", "timm", "legacy_xception"),
    Network("resnet18", "timm", "resnet18.a1_in1k", pretrained=True),
    Network("resnet50", "timm", "resnet50.a1_in1k", pretrained=True),
    Network("unet", "local", "unet", size=256),
    Network("vgg16_features", "torchvision features", "vgg16_bn"),
)


def networks_named(names: tuple[str, ...]) -> list[Network]:
    """The networks with these names, or the whole suite for none."""
    return [network for network in SUITE if not names or network.name in names]
