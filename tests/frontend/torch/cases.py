"""Calls that between them use every rule. A tuple stands for a random float tensor of that shape."""

import torch
import torch.nn.functional as F
from torch import tensor

aten = torch.ops.aten
V, M, B = (5,), (3, 4), (2, 3, 4)
IMAGE, VOLUME = (2, 4, 7, 6), (1, 2, 4, 5, 4)
TIES = tensor([[1.0, 1.0, 0.0, -1.0], [0.0, 0.0, 6.0, 6.0], [3.0, -3.0, 3.0, 0.5]])
INTS = tensor([[7, -7, 0, 3], [-1, 2, 9, -8], [4, 4, 1, 5]])
ROWS, PICKS = tensor([2, 0, 2]), tensor([[0, 3], [2, 1], [1, 0]])
MASK = INTS > 1
WORDS, OFFSETS = tensor([1, 2, 4, 1, 0, 3, 2]), tensor([0, 2, 2, 5])
QUERY, KEYS = (2, 4, 3, 8), (2, 4, 5, 8)
BLIND_ROW = torch.arange(15).reshape(3, 5) % 4 * torch.arange(3)[:, None] > 0


def each(names, *args, **kwargs):
    return lambda *xs: [getattr(F, name)(*xs, *args, **kwargs) for name in names.split()]


def methods(names, *args, **kwargs):
    return lambda *xs: [getattr(torch, name)(*xs, *args, **kwargs) for name in names.split()]


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def in_place(x):
    y = x * 2
    y[1].add_(1)
    y.t()[::2].mul_(x[:, 0])
    y.diagonal(-1).copy_(x[0, :2])
    y.as_strided((2,), (5,), 2).sub_(x[1, :2])
    return y.relu_()


def without_gradient(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale + x.detach() * x


def rotary(x, angles):
    turned = torch.view_as_complex(x.reshape(2, 3, 2, 2)) * torch.polar(torch.ones_like(angles), angles.detach())
    return torch.view_as_real(turned).flatten(2)


def spectral(x):
    bins = torch.fft.rfft2(x, norm="ortho")
    mixed = (bins @ bins[0].conj() - 1j) / (bins + 9)
    return torch.fft.irfft2(mixed, (3, 5)), torch.fft.irfft(bins[..., :2], 4), torch.fft.fft(x, dim=1).imag


def bags(mode, **kwargs):
    return lambda table, words, offsets: F.embedding_bag(words, table, offsets, mode=mode, **kwargs)


def resized(mode, *settings):
    return lambda x: [F.interpolate(x, mode=mode, **kwargs) for kwargs in settings]


def sampled(*modes):
    return lambda x, grid: [
        F.grid_sample(x, grid, mode, padding, corners)
        for mode in modes
        for padding, corners in (("zeros", False), ("border", True), ("reflection", False), ("reflection", True))
    ]


CASES = {
    # Elementwise
    "unary": (
        methods("abs neg exp expm1 sin cos tan tanh sinh cosh atan asinh erf erfc signbit sigmoid sign square exp2"),
        M,
    ),
    "positive": (lambda x: methods("log log1p log2 log10 sqrt rsqrt reciprocal acosh")(x.abs() + 1.5), M),
    "bounded": (lambda x: [*methods("asin acos atanh")(x.tanh() / 2), torch.logit(x.sigmoid())], M),
    "rounding": (lambda x: [*methods("floor ceil round trunc frac")(x * 3), x.round(decimals=1)], M),
    "binary": (methods("add sub mul div atan2 maximum minimum fmod remainder hypot logaddexp fmax copysign"), M, (4,)),
    "scaled": (lambda x, y: [x.add(y, alpha=2), torch.rsub(x, y, alpha=3), 1 - x, 2 / x, x.lerp(y, 0.3)], M, M),
    "fused": (methods("addcmul addcdiv", value=0.5), M, M, M),
    "powers": (lambda x: [*((x.abs() + 1) ** p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7, x)), 2**x], M),
    "division": (
        lambda i, x: [i / 2, i // 2, i // -3, i % 3, i.div(2, rounding_mode="trunc"), i**2, x.detach() // 0.1],
        INTS,
        TIES,
    ),
    "promotion": (
        lambda i, x, m: [i * 0.5, i + x, m + m, m * 2, i.int() + tensor(1), x + x.double(), i.sin(), i < 0.5, m.sum()],
        INTS,
        M,
        MASK,
    ),
    "comparisons": (methods("eq ne lt le gt ge logical_and logical_or logical_xor"), TIES, INTS),
    "bits": (lambda i, m: [i & 6, i | i.flip(0), i ^ 5, ~i, i << 2, i >> 1, ~m, m.logical_not()], INTS, MASK),
    "classes": (lambda x: methods("isnan isinf isfinite nan_to_num")(x.detach() / 0), TIES),
    "where": (
        lambda x, m: [x.where(m, 2), torch.where(m, 1.0, 0), x.masked_fill(m, -1), x.tril(-1), x.triu()],
        M,
        MASK,
    ),
    "corners": (lambda x: [x.clamp(0, 3), x.clamp_min(1), x.clamp_max(1), x.abs(), x.maximum(x.flip(1))], TIES),
    "clamp_tensor": (lambda x, y: x.clamp(y, y + 1), M, (4,)),
    # Activations
    "activations": (
        each("relu relu6 hardtanh leaky_relu elu selu celu gelu silu mish softplus hardswish hardsigmoid logsigmoid"),
        TIES,
    ),
    "more_activations": (lambda x: [*each("glu softsign tanhshrink")(x), F.gelu(x, approximate="tanh")], M),
    "steep": (lambda x: each("elu softplus silu logsigmoid mish")(x * 40), TIES),
    "prelu": (F.prelu, B, (3,)),
    "softmax": (lambda x: [x.softmax(1), x.log_softmax(-1), x.logsumexp((0, 2)), x.sum().softmax(0)], B),
    # Creation and movement
    "creation": (
        lambda x: [
            x + torch.arange(4),
            torch.arange(1, 2, 0.25),
            torch.arange(9, 0, -2),
            torch.linspace(0, 1, 5),
            torch.eye(3),
            torch.full_like(x, 2),
            x.new_ones(2),
            x * tensor([1.0, 2, 3, 4]),
        ],
        M,
    ),
    "views": (lambda x: [x.permute(2, 0, 1).reshape(4, 6), x[None].squeeze().mT + 0, x[:, -1, 1::2].exp()], B),
    "copies": (
        lambda x: [x.repeat(2, 1, 2), x[:, None].expand(3, 2, 4) + 0, x.flip(0, 1), x.repeat_interleave(2, 1)],
        M,
    ),
    "roll": (lambda x: [x.roll(1), x.roll((1, -5), (0, 2))], B),
    "split": (lambda x: [part * 2 for part in (*x.split(3, 2), *x.chunk(2, 1), *x.unbind(), *x.split([1, 2], 1))], B),
    "join": (lambda x, i: [torch.cat([x, i, x[:0]]), torch.stack([x, x * 2], -1), torch.cat([x] * 6, 1)], M, INTS),
    "diagonal": (lambda x: [x.diagonal(1, 2, 1) * 2, x[0].diag_embed(), x[0, :, :3].trace()], B),
    "unfold": (lambda x: [x.unfold(2, 3, 2) * 2, F.unfold(x, (2, 3), (2, 1), 1, 2)], IMAGE),
    "fold": (lambda x: F.fold(x, (4, 5), 2), (1, 8, 12)),
    "as_strided": (lambda x: [(x * 2).as_strided((2, 3), (3, 2), 1) + 0, (x * 2)[:, 1].as_strided((2,), (8,)) + 0], M),
    "pad": (lambda x: [F.pad(x, (1, 2, 3, -1), mode) for mode in ("constant", "reflect", "replicate")], IMAGE),
    "pad_circular": (lambda x: F.pad(x, (1, 2), "circular"), B),
    "shuffle": (lambda x: [F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)], IMAGE),
    "in_place": (in_place, M),
    "no_grad": (without_gradient, M),
    # Indexing
    "gather": (lambda x, i, r: [x.gather(1, i), x.index_select(0, r), x.take(i), x[:, [3, -1]]], M, PICKS, ROWS),
    "index": (lambda x, r: [x[:, r], x[:, r, -r], x[r // 2, :, r[:, None]], x[torch.arange(2), r[:2]]], B, ROWS),
    "index_put": (
        lambda x, r, y: [assigned(x, (slice(None), r[:2]), y), x.index_put((r // 2,), y, True)],
        B,
        ROWS,
        (4,),
    ),
    "index_put_apart": (lambda x, r, y: assigned(x, (r[:2] // 2, slice(None), r[:2]), y), B, ROWS, (2, 3)),
    "mask_put": (lambda x, m, y: [assigned(x, m, 2.0), assigned(x, (m[:, 0],), y.detach())], M, MASK, (4,)),
    "scatter": (
        lambda x, i, y: [x.scatter(1, i, y), x.scatter(1, i, 2), x.scatter_add(1, i // 2, y)],
        M,
        PICKS,
        (3, 2),
    ),
    "scatter_reduce": (
        lambda x, i, y: [
            x.scatter_reduce(1, i // 2, y, how, include_self=own)
            for how in ("sum", "mean", "amax", "amin")
            for own in (False, True)
        ],
        M,
        PICKS,
        (3, 2),
    ),
    "index_add": (
        lambda x, r, y: [x.index_add(0, r, y, alpha=2), x.index_copy(0, r[:2], y[:2]), x.index_fill(1, r, 1)],
        M,
        ROWS,
        M,
    ),
    "masked_scatter": (torch.masked_scatter, M, MASK, (12,)),
    "search": (
        lambda x, i: [F.one_hot(i, 4), torch.bucketize(x, tensor([0.0, 1, 3])), torch.searchsorted(x.sort()[0], x)],
        TIES,
        PICKS,
    ),
    "histogram": (
        lambda x: [y.detach().histc(*bins) for y in (x, x * 0) for bins in [(4, -1, 3), (7, 0, 6), (5,)]],
        TIES,
    ),
    "repeat_by_counts": (lambda x, r: x.repeat_interleave(r, 0, output_size=4), M, ROWS),
    # Reductions
    "totals": (lambda x: [*methods("sum mean prod var std norm")(x), *methods("sum mean prod var std", 1)(x)], B),
    "moments": (lambda x: [*torch.var_mean(x, (0, 2), keepdim=True), *torch.std_mean(x, 1, correction=0)], B),
    "ties": (lambda x: [x.max(), x.amax(1), x.amin(0), *x.max(1), *x.min(0, True), x.argmax(), x.argmin(1)], TIES),
    "any": (lambda m: [m.any(), m.all(0), m.any((0, 1), True), m.count_nonzero()], MASK),
    "norms": (lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (1, 2, 3, torch.inf)], M),
    "zero_norm": (lambda x: [(x * 0).norm(dim=1), F.normalize(x), F.cosine_similarity(x, x.flip(0))], M),
    "distances": (lambda x, y: [torch.cdist(x, y), torch.cdist(x, y, 1), F.pdist(x)], M, (2, 4)),
    "scans": (lambda x, m: [x.cumsum(1), m.cumsum(0), x.detach().cumprod(1)], M, MASK),
    "sort": (lambda x: [*x.sort(0), *x.sort(descending=True, stable=True), *x.topk(2), x.argsort(), *x.median(1)], M),
    # Products
    "matmul": (lambda a, b, v: [a @ b, a[0] @ b[0], a @ b[0], a @ v, v @ v, a[:, None] @ b], B, (2, 4, 5), (4,)),
    "addmm": (lambda c, a, b: [c.addmm(a[0], b[0], beta=2, alpha=3), c.baddbmm(a, b, beta=0)], V, B, (2, 4, 5)),
    "linear": (lambda x, w, b: [F.linear(x, w, b), F.linear(x[0], w), F.linear(x[0, 0], w, b)], B, (5, 4), V),
    "einsum": (lambda a, b: [torch.einsum("...ij,kj", a, b), torch.einsum("bij,kj,ij->bk", a, b, b)], B, M),
    "bilinear": (F.bilinear, (2, 3), (2, 4), (5, 3, 4), V),
    "attention": (
        lambda *qkv: each("scaled_dot_product_attention", is_causal=True, scale=0.4)(*qkv),
        QUERY,
        KEYS,
        KEYS,
    ),
    "self_attention": (lambda x: F.scaled_dot_product_attention(x, x, x), QUERY),
    "masked_attention": (F.scaled_dot_product_attention, QUERY, KEYS, KEYS, BLIND_ROW),
    "biased_attention": (F.scaled_dot_product_attention, QUERY, KEYS, KEYS, (4, 3, 5)),
    "grouped_attention": (each("scaled_dot_product_attention", enable_gqa=True), QUERY, (2, 2, 5, 8), (2, 2, 5, 8)),
    # Norms
    "layer_norm": (lambda x, w, b: [F.layer_norm(x, M, w, b), F.layer_norm(x, (4,)), F.rms_norm(x, M, w)], B, M, M),
    "group_norm": (lambda x, w, b: [F.group_norm(x, 2, w, b), F.instance_norm(x, weight=w, bias=b)], IMAGE, (4,), (4,)),
    "batch_norm": (
        lambda x, w, b: [F.batch_norm(x, None, None, w, b, True), F.batch_norm(x, b.detach(), w.detach().exp(), w, b)],
        IMAGE,
        (4,),
        (4,),
    ),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 2), B, (1, 1, 4)),
    # Windows
    "conv1d": (lambda x, w: [F.conv1d(x, w, padding="same"), F.conv1d(x[0], w, stride=2)], B, (5, 3, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), IMAGE, (6, 2, 3, 2), (6,)),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=4), IMAGE, (4, 1, 3, 3)),
    "conv3d": (lambda x, w: F.conv3d(x, w, stride=2, padding=1), VOLUME, (3, 2, 2, 3, 2)),
    "conv_transpose2d": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, (1, 0), 2, (1, 2)),
        IMAGE,
        (4, 3, 3, 2),
        (6,),
    ),
    "conv_transpose3d": (lambda x, w: F.conv_transpose3d(x, w, stride=2), VOLUME, (2, 3, 2, 2, 2)),
    "max_pool": (lambda x: [F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 2, 2, 0, 2, True, True)], IMAGE),
    "max_pool_ties": (lambda x: [F.max_pool2d(x[None], 2, 1), F.max_pool1d(x, 2)], TIES),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2, return_indices=True), VOLUME),
    "avg_pool": (
        lambda x: (
            [F.avg_pool2d(x, 3, 2, 1, True, padded) for padded in (False, True)]
            + [F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool1d(x[0], 2), F.avg_pool3d(x, 2)]
        ),
        IMAGE,
    ),
    "adaptive_avg": (
        lambda x: [*(F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), (3, 8))), F.adaptive_avg_pool3d(x, 3)],
        IMAGE,
    ),
    "adaptive_max": (lambda x: [*F.adaptive_max_pool2d(x, (3, 4), True), F.adaptive_max_pool2d(x, (1, 2))], IMAGE),
    # Resampling
    "nearest": (resized("nearest", {"scale_factor": 2}, {"size": (5, 11)}, {"scale_factor": 1.7}), IMAGE),
    "nearest_exact": (resized("nearest-exact", {"size": 7}, {"scale_factor": 0.6}), B),
    "linear_1d": (resized("linear", {"size": 7}, {"scale_factor": 1.6}), B),
    "bilinear_2d": (
        resized(
            "bilinear", {"scale_factor": 2}, {"size": (4, 9), "align_corners": True}, {"size": 3, "antialias": True}
        ),
        IMAGE,
    ),
    "bicubic": (resized("bicubic", {"scale_factor": 1.5}, {"size": 4, "antialias": True}), IMAGE),
    "trilinear": (resized("trilinear", {"scale_factor": 2}), VOLUME),
    "grid_sample": (sampled("bilinear", "nearest", "bicubic"), IMAGE, (2, 3, 2, 2)),
    "grid_sample_3d": (sampled("bilinear"), VOLUME, (1, 2, 3, 2, 3)),
    "affine_grid": (lambda theta: F.affine_grid(theta, IMAGE, False), (2, 2, 3)),
    # Embeddings
    "embedding": (
        lambda w, i: [F.embedding(i, w), F.embedding(i, w, 1), F.embedding(i, w, scale_grad_by_freq=True)],
        (5, 3),
        PICKS,
    ),
    "bag_sum": (bags("sum", padding_idx=-3), (5, 3), WORDS, OFFSETS),
    "bag_mean": (bags("mean", include_last_offset=True), (5, 3), WORDS[:5], OFFSETS),
    "bag_max": (bags("max"), (5, 3), WORDS, OFFSETS),
    "bag_weighted": (lambda w, i, s: F.embedding_bag(i, w, mode="sum", per_sample_weights=s), (5, 3), PICKS, (3, 2)),
    # Complex numbers
    "rotary": (rotary, B, (3, 2)),
    "spectrogram": (lambda x: torch.stft(x, 8, 3, window=torch.hann_window(8), return_complex=True).abs(), (2, 20)),
    "spectral": (spectral, B),
    # Losses
    "cross_entropy": (
        lambda x, y: [
            F.cross_entropy(x, y),
            F.cross_entropy(x, y, tensor([1.0, 2, 3, 4]), ignore_index=0),
            F.cross_entropy(x, y, reduction="none", label_smoothing=0.1),
            F.cross_entropy(x, x.flip(0).softmax(1), reduction="sum"),
            F.cross_entropy(x[0], y[0]),
        ],
        M,
        ROWS,
    ),
    "dense_cross_entropy": (lambda x, y: F.cross_entropy(x, y.where(y > 0, -100)), (3, 4, 2), PICKS),
    "regression": (each("mse_loss l1_loss smooth_l1_loss huber_loss"), M, M),
    "binary_losses": (
        lambda x, y: [
            F.binary_cross_entropy(x.sigmoid(), y.float()),
            F.binary_cross_entropy_with_logits(x, y.float()),
            F.kl_div(x.log_softmax(1), y / 2, reduction="batchmean"),
        ],
        TIES,
        MASK,
    ),
}
