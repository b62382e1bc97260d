"""The steps of which random PyTorch programs are made, one to a line.

`{a|b}` is one of its choices. `{x}` is the operand, and `{y}` another value of the program. `{i}`
and `{j}` are two axes of the operand, `{c}` and `{w}` the sizes of its second and last, `{d}` the
number of its axes after the second, and `{n}` a small number. A step need not fit every operand:
one that PyTorch refuses is drawn again.
"""

LINEAR = """
nn.Linear({w}, {n}, bias={True|False})({x})
nn.Linear({w}, {w})(nn.Linear({w}, {w})({x}).tanh())
"""

LAYERS = """
nn.Conv1d({c}, {n}, {1|2|3}, stride={1|2}, padding={0|1|2}, dilation={1|1|2})({x})
nn.Conv1d({c}, {c}, {2|3}, padding='same', groups={1|2|{c}})({x})
nn.Conv2d({c}, {n}, {1|3|(2, 3)}, stride={1|2|(2, 1)}, padding={0|1}, bias={True|False})({x})
nn.Conv2d({c}, 2 * {c}, 3, stride={1|2}, padding={1|2}, dilation={1|2}, groups={2|{c}})({x})
nn.Conv2d({c}, {n}, 3, padding=1, padding_mode='{reflect|replicate|circular}')({x})
nn.ConvTranspose1d({c}, {n}, {2|3}, stride={1|2|3}, padding={0|1}, dilation={1|2})({x})
nn.ConvTranspose2d({c}, 4, {2|3}, 2, padding={0|1}, output_padding={0|1}, groups={1|2})({x})
nn.LayerNorm({w}, elementwise_affine={True|True|False})({x})
{x} * ({x}.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt() * parameter({w})
nn.GroupNorm({1|2|{c}}, {c})({x})
nn.BatchNorm{1|2}d({c})({x})
nn.InstanceNorm{d}d({c}, affine=True)({x})
nn.PReLU({1|{c}})({x})
nn.Embedding(7, {n|{w}})(tokens)
nn.Embedding(7, {w})(torch.arange({x}.size(-2)) % 7) + {x}
nn.{LSTM|GRU|RNN}({w}, {2|3}, batch_first={True|False}, bidirectional={True|False})({x})[0]
nn.GRU({w}, 2, num_layers={1|2}, batch_first=True)({x})[1]
nn.LSTM({w}, 2, batch_first=True)({x})[1][{0|1}]
nn.MultiheadAttention({w}, {1|2}, batch_first=True)({x}, {y}, {y}, need_weights={True|False})[0]
{x} {+|-|*} parameter({{w}|1|1, {w}|{c}, 1})
torch.addmm(parameter({n}), {x}, parameter({w}, {n}), beta={1|0.5}, alpha={1|2})
"""

WINDOWS = """
F.max_pool{d}d({x}, {2|3}, stride={1|2}, padding={0|1}, ceil_mode={False|False|True})
F.avg_pool{d}d({x}, {2|3}, stride={1|2}, padding={0|1}, count_include_pad={True|False})
F.adaptive_{avg|max}_pool{d}d({x}, 1)
F.interpolate({x}, scale_factor={2|1.5|0.5}, mode='{nearest|linear|bilinear|bicubic}')
F.interpolate({x}, size={3|5|{y}.shape[2:]}, mode='{nearest|linear|bilinear}')
F.interpolate({x}, {size=4|scale_factor=2}, mode='{linear|bilinear|bicubic}', align_corners=True)
F.pixel_shuffle({x}, 2)
F.unfold({x}, 2, padding={0|1}, stride={1|2})
F.pad({x}, {(1, 2)|(0, 1, 2, 0)|(-1, 1)}, value={0.0|0.5})
F.pad({x}, {(1, 2)|(1, 0)} * {d}, mode='{reflect|replicate|circular}')
"""

ELEMENTWISE = """
F.{relu|relu6|leaky_relu|elu|selu|celu|hardtanh}({x})
F.{gelu|silu|mish|softplus|softsign|logsigmoid|hardswish|tanhshrink}({x})
F.gelu({x}, approximate='tanh')
F.glu({x}, {i})
{x}.{tanh|sigmoid|sin|cos|atan|erf|abs|neg|square}()
{x}.tanh().{exp|tan}()
({x} * {x} + 0.5).{log|log1p|sqrt|rsqrt|reciprocal}()
({x}.abs() + 0.5) ** {1.5|-2|{y}.tanh()}
{x} ** {2|3}
{x} {+|-|*} {y}
{x} {+|-|*} {y}.mean({i}, keepdim=True)
{x} / ({y} * {y} + 1)
{x} / {x}.size({i})
torch.{maximum|minimum}({x}, {y} + 0.1)
torch.lerp({x}, {y}, {0.3|{x}.sigmoid()})
torch.where({x} > 0.1, {{x}|{x}.sin()|0.5}, {y})
{x}.masked_fill({y} > 0.3, {0.0|-2.0})
{x}.clamp({min=-0.4|max=0.6|-0.7, 0.3})
{x}.double().sin().to({x}.dtype)
{x}.{tril|triu}({0|1|-1})
"""

REDUCTIONS = """
{x}.{sum|mean|amax|amin|logsumexp}({{i}|({i}, {j})}, keepdim={True|False})
{x}.{max|min}({i}, keepdim={True|False})[0]
{x}.{sum|mean|max|norm|std}() * {y}
{x}.{sum|mean}()
{x}.cos().prod({i})
{x}.{std|var}({i}, unbiased={True|False}, keepdim={True|False})
({x} * ({x}[..., :1] > 0)).{std|var}(-1)
{x}.norm({1|2|2|3}, dim={i}, keepdim={True|False})
F.normalize({x}, dim={i})
F.cosine_similarity({x}, {y} + 0.5, dim={i})
torch.cdist({x}, {{x}|{y}}, compute_mode='use_mm_for_euclid_dist')
{x}.{softmax|log_softmax}({i})
{x}.cumsum({i})
F.mse_loss({x}, {y} + 0.1, reduction='{mean|none}')
F.cross_entropy({x}, {y}.argmax(1), reduction='{mean|sum|none}')
"""

PRODUCTS = """
{x} @ {y}.transpose(-1, -2)
{x}.transpose(-1, -2) @ {y}
torch.einsum('{...i,...i->...|...ij,...kj->...ik|bi,bj->bij|bij,bik->jk|bchw,bdhw->bcd}', {x}, {y})
F.scaled_dot_product_attention({x}, {y}, {y}, is_causal={True|False})
"""

LAYOUT = """
torch.{cat|stack}([{x}, {y}{|, {x}}], {i})
torch.sub(*{x}.split({2|3}, {i}))
{x}.split([1, {x}.size({i}) - 1], {i})[{0|1}]
torch.mul(*{x}.chunk(2, {i}))
{x}.tensor_split({2|3|[1, 3]}, {i})[{0|1|-1}]
torch.mul(*{x}.unbind({i}))
{x}[{|:, |..., }{1:|:-1|::2|1::3|-2:|0|-1|None|[1, 0, 1]}]
{x}.narrow({i}, {0|1}, {x}.size({i}) // 2)
{x}.index_select({i}, torch.tensor([{0|1, 1, 0}]))
{x}.gather({i}, {y}.argmax({i}, keepdim=True))
{x}[torch.arange({x}.size(0)), tokens[:, 0] % {x}.size(1)]
{x}.{scatter|scatter_add}({i}, {y}.argmax({i}, keepdim=True), {y}.mean({i}, keepdim=True))
assigned({x}, {0|-1|slice(1, None)|slice(None, None, 2)}, {y})
{x}.flip({{i}|{i}, {j}})
{x}.roll({1|-1|2}, {i})
{x}.transpose({i}, {j})
{x}.permute({1, 0|2, 0, 1|0, 2, 1|0, 2, 3, 1|0, 3, 1, 2})
{x}.flatten({0|1|2|0, 1})
{x}.reshape({{x}.size(0), -1|-1, {w}|{x}.size(0), 2, -1|*{x}.shape[:-1], 2, -1})
{x}.unsqueeze({i})
{x}.mean({i}, keepdim=True).squeeze({{i}|})
{x}.squeeze()
{x}.expand_as({y})
{x}.repeat({2, 1|1, 2, 1|1, 1, 2, 2})
{x}.repeat_interleave(2, {1|-1})
{x}.diagonal(0, {i}, {j})
{x}.sort({i}, descending={True|False})[0]
{x}.topk({1|2}, {i}, largest={True|False})[0]
"""

SIZED_BY_DATA = """
{x}[{y} > {y}.mean() - 0.1]
{x}[{x}[..., 0] > {x}[..., 0].mean() - 0.1]
{x}.masked_select({y} > -0.2)
{x}[(tokens[:, 0] >= tokens[0, 0]).nonzero()[:, 0]]
{x}[:, : tokens[0, 0] % 3 + 1]
"""

LINEAR_STEPS = LINEAR.strip().splitlines()
LAYER_STEPS = 2 * LINEAR_STEPS + LAYERS.strip().splitlines()
STEPS = LAYER_STEPS + [
    step
    for table in (WINDOWS, ELEMENTWISE, REDUCTIONS, PRODUCTS, LAYOUT, SIZED_BY_DATA)
    for step in table.strip().splitlines()
]
