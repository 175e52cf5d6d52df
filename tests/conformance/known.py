"""The entries of PyTorch's op_db and module_db that the device does not simply get right.

Each table maps a reason to the entries it holds for: `name`, or `name:dtype` for one dtype.
"""

WRONG = {
    "Over a single feature the weight's gradient is zero, and the CPU's is rounding noise": """
        native_layer_norm:float32 nn.functional.layer_norm:float32""",
    "There are no sparse tensors": "to_sparse sparse.sampled_addmm sparse.mm.reduce",
    "There is no complex32": "chalf complex:float16 view_as_complex:float16",
    "Of equal elements another is chosen, which PyTorch leaves open": """
        kthvalue:int64 kthvalue:uint8 topk:int64 topk:uint8 topk:bfloat16
        mode:int64 mode:uint8 mode:bool mode:bfloat16 mode:float16
        sort:bool sort:bfloat16 sort:float16 sort:uint8 argsort:bool argsort:bfloat16""",
    "A softmax of large scores magnifies one rounding of them": """
        nn.functional.multi_head_attention_forward:bfloat16""",
    "The CPU rounds coordinates to the half type, and the device keeps float32": """
        grid_sampler_2d:bfloat16 grid_sampler_2d:float16 nn.functional.grid_sample:bfloat16""",
}

FALLS_BACK = {
    "LAPACK's singular value decomposition, whose signs no other algorithm would give": """
        svd svd_lowrank pca_lowrank pinverse norm.nuc linalg.svd linalg.svdvals linalg.cond
        linalg.matrix_norm linalg.matrix_rank linalg.pinv linalg.pinv.singular linalg.lstsq
        linalg.lstsq.grad_oriented linalg.norm linalg.norm.subgradients_at_zero""",
    "LAPACK's eigenvalues, likewise": """
        linalg.eig linalg.eigvals linalg.eigh linalg.eigvalsh linalg.matrix_rank.hermitian
        linalg.pinv.hermitian linalg.matrix_sqrth linalg.polar""",
    "The steps depend on the data": """
        linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve matrix_exp igamma igammac""",
    "With `dim` only": "unique unique_consecutive",
    "With volumes only": "nn.functional.grid_sample grid_sampler_3d",
    "Deprecated for `linalg.cholesky`, which is lowered": "cholesky",
    "No lowering has been written": """
        nn.functional.fractional_max_pool2d
        nn.functional.fractional_max_pool3d histogram histogramdd hash_tensor
        _segment_reduce.lengths _segment_reduce.offsets special.airy_ai special.bessel_j0
        special.bessel_j1 special.bessel_y0 special.bessel_y1 special.spherical_bessel_j0""",
}

OTHER_EDGES = {
    "Which of two equal zeros is the larger, which on the CPU depends on the layout": """
        clamp_min:float32 clamp_max:float32 max.binary:float32 min.binary:float32 maximum:float32
        minimum:float32""",
    "Negative zero keeps its sign, where the CPU drops it": """
        nn.functional.softshrink:float32 special.i1:float32 special.i1e:float32
        special.modified_bessel_i1:float32""",
    "The CPU gives NaN where the quotient overflows, and the device the remainder": """
        fmod:float32 remainder:float32 __rmod__:float32""",
    "At the poles and beyond 1e12 both give noise": """
        special.zeta:float32 polygamma.polygamma_n_0 polygamma.polygamma_n_1
        polygamma.polygamma_n_2 polygamma.polygamma_n_3 polygamma.polygamma_n_4
        special.polygamma.special_polygamma_n_0""",
}

OTHER_ERRORS = {
    "A value in a complex tensor is not read, and loses its imaginary part": "masked_fill",
}

WRONG_MODULES = {}

MODULES_THAT_FALL_BACK = {
    "No lowering has been written": "nn.FractionalMaxPool2d nn.FractionalMaxPool3d",
}
