"""Build the applications' models, each with a realistic input beside it.

pip install transformers diffusers dynamic-network-architectures silero-vad spandrel timm monai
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
from suite import APPLICATIONS, FOLDER, HELD_OUT_APPLICATIONS, Network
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


# The held-out applications, on which nothing is tuned


@application
def r2plus1d(network: Network) -> Feed:
    from torchvision.models.video import r2plus1d_18

    scene = photograph(112, 128)
    clip = np.stack([scene[..., shift : shift + 112] for shift in range(8)], 2)
    return export(network, with_statistics(r2plus1d_18(), clip), input=clip)


class LastFlow(nn.Module):
    def __init__(self) -> None:
        from torchvision.models.optical_flow import raft_small

        super().__init__()
        self.raft = raft_small()

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return self.raft(first, second)[-1]


@application
def raft(network: Network) -> Feed:
    left, right, _ = skimage.data.stereo_motorcycle()
    first, second = (2 * photograph(256, 384, image) - 1 for image in (left, right))
    return export(network, LastFlow(), first=first, second=second)


@application
def encodec(network: Network) -> Feed:
    """A causal audio codec's two halves, on a chunk of 160 ms."""
    from transformers import EncodecConfig, EncodecModel

    codec = EncodecModel(EncodecConfig())
    return export(
        network, nn.Sequential(codec.encoder, codec.decoder), input=voice(3840)[None, None]
    )


@application
def segresnet(network: Network) -> Feed:
    from monai.networks.nets import SegResNet

    module = SegResNet(init_filters=16, in_channels=1, out_channels=3)
    return export(network, module, input=volume(96))


@application
def yolo11n_seg(network: Network) -> Feed:
    from ultralytics.nn.tasks import SegmentationModel

    image = photograph(640, 640)
    module = with_statistics(SegmentationModel("yolo11n-seg.yaml", verbose=False), image)
    module.model[-1].export, module.model[-1].format = True, "onnx"
    return export(network, module, input=image)


@application
def detr(network: Network) -> Feed:
    from transformers import DetrForObjectDetection

    module = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return export(network, module, input=4 * photograph(480, 640) - 2)


@application
def segformer(network: Network) -> Feed:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    image, module = photograph(512, 512), SegformerForSemanticSegmentation(SegformerConfig())
    return export(network, with_statistics(module, image), input=image)


@application
def hifigan(network: Network) -> Feed:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig, WhisperFeatureExtractor

    mels = WhisperFeatureExtractor()(voice(16_000), sampling_rate=16_000, return_tensors="np")
    frames = np.ascontiguousarray(mels.input_features[..., :100].transpose(0, 2, 1))
    module = SpeechT5HifiGan(SpeechT5HifiGanConfig(normalize_before=False))
    return export(network, module, input=frames)


@application
def wav2vec2(network: Network) -> Feed:
    from transformers import Wav2Vec2ForCTC

    module = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return export(network, module, input=10 * voice(48_000)[None])


@application
def hrnet(network: Network) -> Feed:
    """The usual backbone of pose estimation."""
    import timm

    image = photograph(256, 192)
    module = timm.create_model("hrnet_w32", features_only=True, feature_location="")
    return export(network, with_statistics(module, image), input=image)


def main(names: list[str]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not (switch.FOLDER / "static.onnx").exists():
        sys.exit("Run benchmarks/switch.py first: it fetches three of the models.")
    for network in (*APPLICATIONS, *HELD_OUT_APPLICATIONS):
        if not names or network.name in names:
            torch.manual_seed(0)
            np.savez(network.sample_path, **BUILDERS[network.name](network))
            print(network.path)


if __name__ == "__main__":
    main(sys.argv[1:])
