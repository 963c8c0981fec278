"""Build the applications' models, each with a realistic input beside it.

pip install transformers diffusers dynamic-network-architectures silero-vad spandrel timm
python benchmarks/build_applications.py [NAME ...]

It also needs what switch.py needs. Weights are seeded where no trained ones are public.
"""

import json
import shutil
import sys
from collections.abc import Callable
from importlib.resources import files

import numpy as np
import skimage.data
import skimage.transform
import switch
import torch
from suite import APPLICATIONS, FOLDER, Network
from torch import nn

Feed = dict[str, np.ndarray]
BUILDERS: dict[str, Callable[[Network], Feed]] = {}


def application(function: Callable[[Network], Feed]) -> Callable[[Network], Feed]:
    BUILDERS[function.__name__] = function
    return function


def export(network: Network, module: nn.Module, **inputs: np.ndarray) -> Feed:
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            arguments,
            network.path,
            input_names=list(inputs),
            opset_version=17,
            dynamo=False,
        )
    return inputs


def photograph(height: int, width: int, image: np.ndarray | None = None) -> np.ndarray:
    image = skimage.data.astronaut() if image is None else image
    pixels = np.atleast_3d(skimage.transform.resize(image, (height, width)))
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def volume(size: int) -> np.ndarray:
    """Nested ellipsoids with noise, standardised as a scan is."""
    z, y, x = np.meshgrid(*[np.linspace(-1, 1, size)] * 3, indexing="ij")
    radius = np.sqrt(z**2 + 1.4 * y**2 + 1.9 * x**2)
    scan = sum(radius < edge for edge in (0.3, 0.6, 0.9))
    scan = scan + np.random.default_rng(0).normal(0, 0.1, scan.shape)
    return ((scan - scan.mean()) / scan.std()).astype(np.float32)[None, None]


def voice(samples: int) -> np.ndarray:
    """A gliding buzz in syllables, over faint hiss, at 16 kHz."""
    time = np.arange(samples) / 16_000
    phase = 2 * np.pi * (140 * time + 6 * np.sin(5 * time))
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    hiss = np.random.default_rng(0).normal(0, 0.002, samples)
    return (0.1 * buzz * np.cos(9 * time) ** 2 + hiss).astype(np.float32)


def with_statistics(module: nn.Module, x: np.ndarray) -> nn.Module:
    """Set its batch normalisations from an input, so that values keep a trained network's size."""
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.from_numpy(np.concatenate([x, x[..., ::-1]])))
    return module


@application
def nnunet(network: Network) -> Feed:
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    module = PlainConvUNet(
        input_channels=1,
        n_stages=5,
        features_per_stage=(32, 64, 128, 256, 320),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2, 2),
        n_conv_per_stage=2,
        num_classes=3,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={},
    )
    module.apply(module.initialize)
    return export(network, module, input=volume(64))


@application
def whisper_encoder(network: Network) -> Feed:
    from transformers import WhisperFeatureExtractor, WhisperModel

    features = WhisperFeatureExtractor()(voice(160_000), sampling_rate=16_000, return_tensors="np")
    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return export(network, encoder, input=features.input_features)


@application
def silero_vad(network: Network) -> Feed:
    shutil.copy(str(files("silero_vad") / "data" / "silero_vad.onnx"), network.path)
    state = np.zeros((2, 1, 128), np.float32)
    return {"input": voice(576)[None], "state": state, "sr": np.array(16_000)}


@application
def mobilevit_xs(network: Network) -> Feed:
    import timm

    image = photograph(256, 256)
    return export(network, with_statistics(timm.create_model("mobilevit_xs"), image), input=image)


@application
def piper(network: Network) -> Feed:
    """Its noise is scaled to nothing, so that runtimes can be compared."""
    shutil.copy(switch.FOLDER / "piper.onnx", network.path)
    ids = json.loads((switch.FOLDER / "piper.onnx.json").read_bytes())["phoneme_id_map"]
    phonemes = "^ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ mi$"  # noqa: RUF001
    tokens = [token for phoneme in phonemes for token in (*ids[phoneme], *ids["_"])][:80]
    return {
        "input": np.array([tokens]),
        "input_lengths": np.array([len(tokens)]),
        "scales": np.array([0, 1, 0], np.float32),
    }


@application
def yolo11n(network: Network) -> Feed:
    shutil.copy(switch.FOLDER / "static.onnx", network.path)
    return {"images": photograph(640, 640)}


@application
def kokoro(network: Network) -> Feed:
    shutil.copy(switch.FOLDER / "kokoro.onnx", network.path)
    return {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 54, 46, 0]]),
        "style": np.load(switch.FOLDER / "voices.npz")["seeded"][12],
        "speed": np.ones(1, np.float32),
    }


class TextReader(nn.Module):
    def __init__(self) -> None:
        from torchvision.models import vgg11_bn

        super().__init__()
        self.features = vgg11_bn().features
        # The last three pools halve only the height, which leaves a row of 64 columns.
        pools = [layer for layer in self.features if isinstance(layer, nn.MaxPool2d)]
        for pool in pools[2:]:
            pool.kernel_size = pool.stride = (2, 1)
        self.lstm = nn.LSTM(512, 256, 2, bidirectional=True)
        self.letters = nn.Linear(512, 96)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.letters(self.lstm(self.features(image).squeeze(2).permute(2, 0, 1))[0])


@application
def text_reader(network: Network) -> Feed:
    line = photograph(32, 256, skimage.data.page()[10:35, :200]).repeat(3, 1)
    return export(network, with_statistics(TextReader(), line), input=line)


@application
def esrgan(network: Network) -> Feed:
    from spandrel.architectures.ESRGAN import ESRGAN

    return export(network, ESRGAN(num_blocks=6), input=photograph(64, 64))


@application
def sd_decoder(network: Network) -> Feed:
    from diffusers.models.autoencoders.vae import Decoder

    module = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))
    latent = np.random.default_rng(0).standard_normal((1, 4, 16, 16), np.float32)
    return export(network, module, input=latent)


def main(names: list[str]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not (switch.FOLDER / "static.onnx").exists():
        sys.exit("Run benchmarks/switch.py first: it fetches three of the models.")
    for network in APPLICATIONS:
        if not names or network.name in names:
            torch.manual_seed(0)
            np.savez(network.sample_path, **BUILDERS[network.name](network))
            print(network.path)


if __name__ == "__main__":
    main(sys.argv[1:])
