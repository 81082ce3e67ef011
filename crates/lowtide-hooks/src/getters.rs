//! PyTorch's own getters of its settings, the current stream and `requires_grad`, called without Python.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::LazyLock;

/// Reads a setting that is a flag or a small enumeration.
#[derive(Clone, Copy)]
pub struct Getter {
    /// It ignores the arguments that it does not have.
    function: extern "C" fn(usize, usize, usize) -> u8,
    arguments: [usize; 3],
}

#[cfg(target_os = "linux")]
fn find(library: &str, symbol: &str) -> Option<*mut c_void> {
    crate::hook::Library::loaded(library).ok()?.find(&std::ffi::CString::new(symbol).ok()?).ok()
}

#[cfg(not(target_os = "linux"))]
fn find(_: &str, _: &str) -> Option<*mut c_void> {
    None
}

const ATEN: &str = "libtorch_cpu.so";

impl Getter {
    /// The getter for the setting that `torch._C` calls `name`, if this PyTorch is known to have one.
    ///
    /// A precision is named with its backend and op, and autocast's settings with their device type.
    pub fn of(name: &str, qualifiers: &[&str]) -> Option<Getter> {
        let place =
            |all: &[&str], index| all.iter().position(|it| Some(it) == qualifiers.get(index));
        let device_type = || Some([place(&["cpu", "cuda"], 0)?, 0, 0]);
        let (library, symbol, arguments) = match name {
            "grad_enabled" => ("libc10.so", "_ZN3c108GradMode10is_enabledEv".into(), [0; 3]),
            "default_dtype" => {
                ("libc10.so", "_ZN3c1031get_default_dtype_as_scalartypeEv".into(), [0; 3])
            }
            "autocast_enabled" => (
                ATEN,
                "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE".into(),
                device_type()?,
            ),
            "autocast_dtype" => (
                ATEN,
                "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE".into(),
                device_type()?,
            ),
            "fp32_precision" => {
                let backend = place(&["generic", "cuda", "mkldnn"], 0)?;
                let op = place(&["all", "conv", "rnn", "matmul"], 1)?;
                let symbol = "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE";
                (ATEN, symbol.into(), [context()?, backend, op])
            }
            _ => (ATEN, method_of_context(name)?, [context()?, 0, 0]),
        };
        // SAFETY: each takes at most these integers, and returns one whose low byte tells its value.
        #[allow(clippy::missing_transmute_annotations)]
        Some(Getter { function: unsafe { transmute(find(library, &symbol)?) }, arguments })
    }

    /// Changes whenever the setting does.
    pub fn read(&self) -> u8 {
        let [first, second, third] = self.arguments;
        (self.function)(first, second, third)
    }
}

/// The address of `at::globalContext()`.
fn context() -> Option<usize> {
    // SAFETY: it returns a reference to a static.
    let get: extern "C" fn() -> usize =
        unsafe { transmute(find(ATEN, "_ZN2at13globalContextEv")?) };
    Some(get())
}

/// The symbol of the method of `at::Context` that reads this setting.
fn method_of_context(name: &str) -> Option<String> {
    let (method, is_const) = match name {
        "blas_preferred_backend" => ("blasPreferredBackend", false),
        "cublas_allow_bf16_reduced_precision_reduction" => ("allowBF16ReductionCuBLAS", true),
        "cublas_allow_fp16_accumulation" => ("allowFP16AccumulationCuBLAS", true),
        "cublas_allow_fp16_reduced_precision_reduction" => ("allowFP16ReductionCuBLAS", true),
        "cublaslt_prefer_grouped_gemm" => ("preferCublasltGroupedGemm", true),
        "cudnn_benchmark" => ("benchmarkCuDNN", true),
        "cudnn_depthwise_kernel" => ("cudnnDepthwiseKernel", true),
        "cudnn_deterministic" => ("deterministicCuDNN", true),
        "cudnn_enabled" => ("userEnabledCuDNN", true),
        "deterministic_algorithms" => ("deterministicAlgorithms", true),
        "linalg_preferred_backend" => ("linalgPreferredBackend", true),
        "miopen_immediate" => ("immediateMiopen", true),
        "mkldnn_deterministic" => ("deterministicMkldnn", true),
        "mkldnn_enabled" => ("userEnabledMkldnn", true),
        "nnpack_enabled" => ("userEnabledNNPACK", true),
        _ => return None,
    };
    let qualifier = if is_const { "K" } else { "" };
    Some(format!("_ZN{qualifier}2at7Context{}{method}Ev", method.len()))
}

/// `c10::cuda::CUDAStream`.
#[repr(C)]
struct Stream {
    _device: [i8; 2],
    id: i64,
}

/// Reads the id of this thread's current stream on one CUDA device.
#[derive(Clone, Copy)]
pub struct StreamGetter(extern "C" fn(i8) -> Stream, i8);

impl StreamGetter {
    /// For a device whose streams PyTorch has been asked about before, so that this cannot fail.
    pub fn of(index: i8) -> Option<StreamGetter> {
        let function = find("libc10_cuda.so", "_ZN3c104cuda20getCurrentCUDAStreamEa")?;
        // SAFETY: the mangled name and PyTorch's headers give this signature.
        #[allow(clippy::missing_transmute_annotations)]
        Some(StreamGetter(unsafe { transmute(function) }, index))
    }

    /// See [`StreamGetter`].
    pub fn read(&self) -> i64 {
        self.0(self.1).id
    }
}

/// Whether a tensor needs gradients. `None` where PyTorch's function for that cannot be found.
///
/// # Safety
/// `tensor` must be a live `c10::TensorImpl`.
pub unsafe fn requires_grad(tensor: *const c_void) -> Option<bool> {
    type Function = unsafe extern "C" fn(*const c_void) -> bool;
    static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
        let function = find("libc10.so", "_ZNK3c1010TensorImpl13requires_gradEv")?;
        // SAFETY: the mangled name and PyTorch's headers give this signature.
        Some(unsafe { transmute::<*mut c_void, Function>(function) })
    });
    // SAFETY: the caller vouches for its one argument.
    FUNCTION.map(|function| unsafe { function(tensor) })
}
