"""Every algorithm and variant. Listing one here enrols it in selection and in the tests."""

from convopt.algorithms.algorithm import Algorithm, Kind
from convopt.algorithms.convolution import Convolution
from convopt.algorithms.depthwise import Depthwise
from convopt.algorithms.direct import Direct, Gemm
from convopt.algorithms.fft import Fft
from convopt.algorithms.grouped import Grouped
from convopt.algorithms.im2col import CopyingGemm, Im2col
from convopt.algorithms.lossy import LOSSY
from convopt.algorithms.ntt import Ntt
from convopt.algorithms.padded import Padded
from convopt.algorithms.paired import Paired
from convopt.algorithms.planar import Planar
from convopt.algorithms.sparse import Sparse, SparseDirect, SparseGemm
from convopt.algorithms.sparse_bytes import SparseBytes, SparseBytesDirect, SparseBytesGemm
from convopt.algorithms.widened import Widened
from convopt.algorithms.winograd import Decomposed, WinogradF2, WinogradF4, WinogradF6

# When two algorithms cost the same, the one listed first is chosen.
_PLAIN: tuple[type[Algorithm], ...] = (
    Gemm,
    Depthwise,
    Direct,
    Im2col,
    Grouped,
    Planar,
    WinogradF2,
    WinogradF4,
    WinogradF6,
    Decomposed,
    Fft,
    Ntt,
    Padded,
)
ALGORITHMS = {algorithm.name: Kind(algorithm) for algorithm in _PLAIN}
LISTED = (
    *ALGORITHMS.values(),
    Kind(Gemm, Paired()),
    Kind(Im2col, Paired()),
    Kind(SparseGemm, Sparse()),
    Kind(SparseDirect, Sparse()),
    Kind(SparseBytesGemm, SparseBytes()),
    Kind(SparseBytesDirect, SparseBytes()),
    Kind(CopyingGemm, Widened()),
    Kind(Im2col, Widened()),
    *LOSSY,
)
KINDS = {(kind.name, kind.variant): kind for kind in LISTED}  # by algorithm and variant


def plainest(convolution: Convolution) -> Algorithm:
    """The first listed algorithm that applies. It sums each window directly, so it is accurate."""
    return next(kind(convolution) for kind in ALGORITHMS.values() if not kind.refusal(convolution))
