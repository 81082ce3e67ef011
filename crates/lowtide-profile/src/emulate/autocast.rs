//! What CUDA's autocast does to each op that it handles.

/// How an op's floating-point arguments are cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cast {
    /// To autocast's own type.
    Lower,
    /// To float32.
    Float,
    /// Not at all, but the op's `dtype` argument becomes float32 unless it was given.
    FloatResult,
    /// To the widest among them.
    Widest,
}

const LOWER: &[&str] = &[
    "addbmm",
    "addmm",
    "addmv",
    "addr",
    "baddbmm",
    "bmm",
    "chain_matmul",
    "einsum",
    "linalg_multi_dot",
    "linalg_vecdot",
    "linear",
    "matmul",
    "mm",
    "mv",
    "prelu",
];
const FLOAT_RESULT: &[&str] = &[
    "cumprod",
    "cumsum",
    "linalg_matrix_norm",
    "linalg_vector_norm",
    "log_softmax",
    "prod",
    "softmax",
    "sum",
];
const WIDEST: &[&str] = &[
    "addcdiv",
    "addcmul",
    "atan2",
    "bilinear",
    "cross",
    "dot",
    "grid_sampler",
    "index_put",
    "scatter_add",
    "tensordot",
    "vdot",
];

impl Cast {
    /// For an op that has an autocast kernel. Most of those run in float32.
    pub fn of(name: &str) -> Cast {
        let is_heavy = ["conv", "_cell", "attention", "_rnn"].iter().any(|it| name.contains(it));
        match () {
            _ if is_heavy || LOWER.contains(&name) => Cast::Lower,
            _ if FLOAT_RESULT.contains(&name) => Cast::FloatResult,
            _ if WIDEST.contains(&name) => Cast::Widest,
            _ => Cast::Float,
        }
    }
}
