"""The ops that programs are drawn from. Each field in braces is an attribute of `Operands`.

An entry need not suit every tensor, since the generator drops a step that the CPU refuses. But
none may have an undefined result: a write reads no memory that it overwrites, a plain scatter has
no index twice, a sort is stable, and a float is in range before it becomes an integer.
"""


def _each(template, names):
    return [template.replace("@", name) for name in names.split()]


VIEWS = [
    "{x}[{part}]",
    "{x}[{head}]",
    "{x}[{tail}]",
    "{x}.select({dim}, {position})",
    "{x}.narrow({dim}, {position}, 1)",
    "{x}.transpose({dim}, {other_dim})",
    "{x}.permute({order})",
    "{x}.reshape({new_shape})",
    "{x}.flatten()",
    "{x}.expand({small}, *{shape})",
    "{x}.diagonal({offset})",
    "{x}.unfold({dim}, {small}, {stride})",
    "{x}.chunk(2, {dim})[-1]",
    "{x}.detach()",
]

UNIT_AXES = [
    "{x}[None]",
    "{x}[..., None]",
    "{x}.unsqueeze({dim})",
    "{x}.squeeze()",
]

MOVES = [
    "{x}.clone()",
    "{x}.contiguous()",
    "{x}.flip({dim})",
    "{x}.roll({offset}, {dim})",
    "{x}.repeat_interleave(2, {dim})",
    "{x}.tile({small})",
    "{x}.tril({offset})",
    "{x}.triu({offset})",
    "torch.cat([{x}, {like}], {dim})",
    "torch.cat([{x}[{tail}], {x}[{head}], {x}], {dim})",
    "torch.stack([{x}, {like}], {dim})",
    "torch.cat([{x}[{head}], {x}[{tail}]] * 9, {dim})",
    "F.pad({x}, ({offset}, {small}), value={number})",
    *_each("F.pad({x}, (1, {stride}), '@')", "reflect replicate circular"),
]

WRITES = [
    *_each("{target}[{tail}] @ {target}[{head}].clone()", "= = += *="),
    *_each("{target}[{head}] @ {target}[{tail}].clone()", "= -="),
    "{target}[{tail}] = {target}[{tail}] {operator} {target}[{head}]",
    "{target}[{head}] = {target}[{tail}] {operator} {number}",
    "{target}[{part}] = {number}",
    "{target}[{part}] = {source}[{part}]",
    "{target}[{part}] {operator}= {number}",
    "{target}[{permutation}] = {target}.clone()",
    "{target}[{mask}] = {number}",
    "{target}.copy_({target}.flip({dim}))",
    "{target}.copy_({target}.roll({offset}, {dim}))",
    "{target}.copy_({target}.transpose({dim}, {other_dim}).clone())",
    "{target}.add_({target}.transpose({dim}, {other_dim}).clone())",
    "{target}.select({dim}, {position}).copy_({target}.select({dim}, 0).clone())",
    "{target}.sub_({target}.amax({dim}, keepdim=True))",
    "{target}.masked_fill_({mask}.clone(), {number})",
    "{target}.index_put_(({row_index},), {source}, accumulate=True)",
    "{target}.index_add_({dim}, {index}, {source})",
    "{target}.index_fill_({dim}, {index}[:2], {number})",
    "{target}.diagonal().fill_({number})",
    *_each("{target}.@_({source})", "copy add sub mul div"),
    *_each("{target}.@_({number})", "fill add mul div clamp_min"),
    *_each("{target}.@_()", "zero neg relu exp tanh"),
]

UNARY = [
    *_each("{x}.@()", "neg abs sign relu floor ceil round trunc frac square reciprocal nan_to_num"),
    *_each("{x}.@()", "exp exp exp2 expm1 log log log2 log1p sqrt rsqrt relu"),
    *_each("{x}.@()", "sin cos tan atan asin sinh cosh asinh tanh sigmoid erf"),
    *_each("{x}.abs().@()", "log sqrt rsqrt"),
    *_each("F.@({x})", "gelu silu softplus elu leaky_relu hardtanh hardswish logsigmoid"),
    "F.gelu({x}, approximate='tanh')",
    "{x}.clamp(-1, {small})",
    "{x} ** {exponent}",
]

ARITHMETIC = [
    *["{x} {operator} {y}"] * 8,
    *["{x} {operator} {number}"] * 3,
    "{y} {operator} {x}",
    "{number} {operator} {x}",
    "{x} {operator} {x}",
    "{x} {operator} {mask}",
    "({x} {operator} {y}) {other_operator} {y}",
    "({x} {operator} {y}) {other_operator} {like}",
    "({x} {operator} {number}) {other_operator} {other_number}",
    "{x} {operator} {y} - {x} {operator} {y}",
    *_each("{x} {operator} {x}.@({dim}, keepdim=True)", "amax amin sum"),
    *_each("{x} - {x}.@()", "max min"),
]

BINARY = [
    *_each("torch.@({x}, {y})", "maximum minimum atan2 hypot logaddexp"),
    "{x}.abs() ** {y}.float()",
    "{x} // {small}",
    "{x} % {small}",
    "{x}.add({y}, alpha={small})",
    "{x}.addcmul({y}, {like})",
    "{x}.addcdiv({y}, {like})",
    "{x}.lerp({like}, 0.3)",
]

MASKS = [
    "{x} {comparison} {y}",
    "{x} {comparison} {number}",
    *_each("{x}.@()", "isnan isinf isfinite logical_not"),
    *_each("{mask} @ ({x} {comparison} {y})", "& | ^"),
    "torch.where({mask}, {x}, {y})",
    "torch.where({mask}, {x}, {number})",
    "torch.where({x} {comparison} {y}, {x}, {y})",
    "{x}.masked_fill({mask}, {number})",
]

REDUCTIONS = [
    *_each("{x}.@({dim}, keepdim={flag})", "sum sum mean amax amin var std logsumexp prod"),
    *_each("{x}.@({dim}, keepdim={flag})", "argmax argmin any all"),
    *_each("{x}.@()", "sum mean max min std norm argmax"),
    *_each("{x}.norm(@, {dim})", "1 2 inf"),
    *_each("{x}.@({dim})", "cumsum cumprod softmax softmax log_softmax diff"),
    *_each("{x}.sort(dim={dim}, descending={flag}, stable=True).@", "values indices"),
    *_each("{x}.max({dim}).@", "values indices"),
    "{x}.cummax({dim}).values",
    "{x}.detach().topk({small}, {dim}).values",
    "{x}.var({dim}, correction=0)",
]

LAYERS = [
    "{x} @ {matrix}",
    "{x} @ {x}.mT",
    "{x}.mT @ {like}",
    "{x} @ {row}",
    "F.linear({x}, {matrix}.T, {bias})",
    "F.conv1d({image}.flatten(2), {filters}[..., 0], stride={stride}, padding={padding})",
    "F.conv2d({image}, {filters}, {bias}, padding=1)",
    "F.conv2d({image}, {filters}, stride={stride}, padding={padding}, dilation={dilation})",
    "F.conv2d({image}, {filters}.transpose(0, 1), padding=1, groups={channels})",
    "F.conv2d({image}, {depthwise_filters}, None, {stride}, {padding}, {dilation}, {channels})",
    "F.conv_transpose2d({image}, {depthwise_filters}, stride={stride}, groups={channels})",
    "F.linear({x}.bfloat16(), {matrix}.T.bfloat16(), {bias}.bfloat16())",
    "{x}.half() @ {matrix}.half()",
    "F.scaled_dot_product_attention({queries}, {bounded_image}, {bounded_image}, is_causal={flag})",
    "torch.gru({image}[0], {state}, [{gru_weights}], False, 1, 0, True, False, False)[0]",
    "F.conv_transpose2d({image}, {filters}.transpose(0, 1), stride={stride})",
    "F.max_pool2d({pooled_image}, {small}, {stride}, {padding}, {dilation}, ceil_mode={flag})",
    "F.avg_pool2d({image}, {small}, {stride}, {padding}, count_include_pad={flag})",
    "F.adaptive_avg_pool2d({image}, {small})",
    "F.interpolate({image}, scale_factor=2)",
    "F.interpolate({image}, scale_factor=2, mode='bilinear')",
    "F.conv2d({image}.contiguous(memory_format=torch.channels_last), {filters})",
    "F.layer_norm({x}, {shape}[-1:])",
    "F.layer_norm({x}, {shape}[-1:], {row}, {row})",
    "F.rms_norm({x}, {shape}[-1:], eps=1e-6)",
    "F.group_norm({image}, 1)",
    "F.batch_norm({image}, None, None, training=True)",
    "F.normalize({x}, dim={dim})",
    "F.mse_loss({x}, {like})",
    "F.cross_entropy({x}.movedim({dim}, -1).reshape(-1, {size})[:1], {index}[:1])",
]

INDEXING = [
    "{x}[{row_index}]",
    "{x}.index_select({dim}, {index})",
    "{x}.gather({dim}, {indices})",
    "{x}.gather({dim}, {x}.argmax({dim}, keepdim=True))",
    "{x}.scatter({dim}, {indices}, {number})",
    "{x}.scatter_add({dim}, {indices}, {like})",
    "{x}.index_add({dim}, {index}, {like})",
    "F.embedding({row_index}, {x})",
    "F.embedding_bag({row_index}[None], {x})",
    "F.embedding({integers} % {matrix}.size(0), {matrix})",
]

CASTS = [
    *_each("{x}.@()", "float float double bfloat16 half bool"),
    *_each("{x}.@().float()", "double bfloat16 half"),
    "{integers}",
]

GRADIENTS = ["torch.autograd.grad({result}, {leaf}, {cotangent}, retain_graph=True)[0]"]

#: Values that the compiler can see, or work out.
CONSTANTS = [
    *_each("torch.@_like({x})", "zeros ones"),
    "torch.full_like({x}, {number})",
    "torch.full({shape}, {number}, device=device)",
    "torch.full((), {number}, device=device)",
    "torch.arange({x}.numel(), device=device).view({shape}).to({x}.dtype)",
    "{x} - {x}",
    "({mask} ^ {mask}).to({x}.dtype)",
]

#: Each family of ops, with its share of the steps.
FAMILIES = [
    (VIEWS, 7),
    (UNIT_AXES, 7),
    (MOVES, 6),
    (WRITES, 14),
    (UNARY, 15),
    (ARITHMETIC, 20),
    (BINARY, 3),
    (MASKS, 5),
    (REDUCTIONS, 10),
    (LAYERS, 8),
    (INDEXING, 4),
    (CASTS, 4),
    (CONSTANTS, 1),
]
