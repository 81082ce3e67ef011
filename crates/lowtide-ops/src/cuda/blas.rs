//! What cuBLAS and cuBLASLt, or their ROCm counterparts, take from the allocator for a product.

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
pub(super) const CUBLASLT_WORKSPACE: u64 = MIB;

/// The bytes of both workspaces, for releases of PyTorch that do not tell. `capability` is as in
/// 86, or as in 94 for AMD's gfx942. `variable` reads the environment.
pub fn blas_workspace(
    is_rocm: bool,
    capability: u32,
    variable: impl Fn(&str) -> Option<String>,
) -> u64 {
    let either = |cuda, rocm| variable(cuda).or_else(|| variable(rocm).filter(|_| is_rocm));
    let blas = either("CUBLAS_WORKSPACE_CONFIG", "HIPBLAS_WORKSPACE_CONFIG");
    let blas =
        blas.as_deref().and_then(configured).unwrap_or(default_workspace(is_rocm, capability));
    let light = either("CUBLASLT_WORKSPACE_SIZE", "HIPBLASLT_WORKSPACE_SIZE");
    let light = light.and_then(|kib| kib.trim().parse::<u64>().ok()?.checked_mul(KIB));
    blas.saturating_add(light.unwrap_or(if is_rocm { 76 * MIB } else { CUBLASLT_WORKSPACE }))
}

pub(super) fn default_workspace(is_rocm: bool, capability: u32) -> u64 {
    match (is_rocm, capability) {
        (true, 94..100) => 128 * MIB,
        (true, _) | (false, 90..) => 32 * MIB,
        (false, _) => 8 * MIB + 128 * KIB,
    }
}

/// The text is pairs of a size in KiB and a count, as in `:4096:2:16:8`.
fn configured(text: &str) -> Option<u64> {
    let numbers: Vec<u64> =
        text.split(':').skip(1).map_while(|it| it.trim().parse().ok()).collect();
    let sizes = numbers.chunks_exact(2).map(|it| it[0].saturating_mul(it[1]).saturating_mul(KIB));
    sizes.reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_overrides_the_defaults_of_each_device() {
        for (is_rocm, capability, name, value, kib) in [
            (false, 80, "", "", 9344),
            (false, 90, "", "", 33 << 10),
            (true, 90, "", "", 108 << 10),
            (false, 80, "CUBLAS_WORKSPACE_CONFIG", ":4096:8", 33 << 10),
            (false, 90, "CUBLAS_WORKSPACE_CONFIG", ":4096:2:16:8", 9344),
            (false, 90, "CUBLAS_WORKSPACE_CONFIG", "large", 33 << 10),
            (false, 90, "HIPBLASLT_WORKSPACE_SIZE", "4096", 33 << 10),
            (true, 94, "HIPBLASLT_WORKSPACE_SIZE", "4096", 132 << 10),
        ] {
            let variable = |asked: &str| (asked == name).then(|| value.to_owned());
            assert_eq!(blas_workspace(is_rocm, capability, variable), kib * KIB, "{name}={value}");
        }
    }
}
