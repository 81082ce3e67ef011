//! Lets a replay draw an op's random numbers again, without disturbing any other thread's.

use lowtide_hooks::{DrawWatch, Drawn, Generator};
use pyo3::intern;
use pyo3::prelude::*;

use crate::devices::Device;
use crate::torch::bindings;

/// How a replay's kernel comes by its generator.
enum Route {
    /// It is one of the op's arguments.
    Argument,
    /// It asks for the default one, and the hook answers.
    Hook(Generator),
    /// It takes this default generator, which has to be rewound.
    Default(Py<PyAny>),
}

/// A generator's state before an op.
pub struct Randomness {
    copy: Py<PyAny>,
    route: Route,
    watch: Option<DrawWatch>,
}

impl Randomness {
    /// `given`: the op's own argument. `is_atens`: its kernels are ATen's, which the hook reaches.
    pub fn capture(
        py: Python<'_>,
        device: &Device,
        given: Option<&Py<PyAny>>,
        is_atens: bool,
    ) -> PyResult<Randomness> {
        let hook = device.generator_hook.filter(|_| is_atens);
        let watch = hook.map(Generator::watch);
        let default = || device.object.getattr(py, intern!(py, "generator"));
        let generator = given.map_or_else(default, |given| Ok(given.clone_ref(py)))?;
        let copy = copy_of(generator.bind(py), device)?.unbind();
        let route = match (given, hook) {
            (Some(_), _) => Route::Argument,
            (None, Some(hook)) => Route::Hook(hook),
            (None, None) => Route::Default(generator),
        };
        Ok(Randomness { copy, route, watch })
    }

    /// Whether the default generator is in another state than at the capture.
    pub fn has_moved(&self, py: Python<'_>, device: &Device) -> PyResult<bool> {
        let (torch, generator) =
            (bindings(py)?, device.object.getattr(py, intern!(py, "generator"))?);
        Ok(!torch.helper(py, &torch.have_same_state, (generator, &self.copy))?.is_truthy()?)
    }

    /// Whether the generator is one of the op's arguments.
    pub fn is_given(&self) -> bool {
        matches!(self.route, Route::Argument)
    }

    /// What has been drawn since the capture.
    pub fn drawn(&self, py: Python<'_>, device: &Device) -> PyResult<Drawn> {
        let torch = bindings(py)?;
        Ok(match (&self.route, self.watch.map(DrawWatch::drawn)) {
            // A kernel that is given a generator need not ask for the default one.
            (Route::Argument, None | Some(Drawn::Nothing)) => Drawn::Alone,
            (Route::Hook(_), Some(Drawn::Alone)) if self.was_seeded(py, device)? => {
                Drawn::WithOthers
            }
            (_, Some(drawn)) => drawn,
            // Any thread may be a data loader's, and nothing tells when it draws.
            (Route::Default(generator), None)
                if device.is_cpu && torch.other_thread_count.call0(py)?.is_truthy(py)? =>
            {
                let same = torch.helper(py, &torch.have_same_state, (generator, &self.copy))?;
                if same.is_truthy()? { Drawn::Nothing } else { Drawn::WithOthers }
            }
            _ => Drawn::Alone,
        })
    }

    /// Whether another thread has given the default generator a new seed, which no hook sees.
    fn was_seeded(&self, py: Python<'_>, device: &Device) -> PyResult<bool> {
        if !bindings(py)?.other_thread_count.call0(py)?.is_truthy(py)? {
            return Ok(false);
        }
        let seed = |it: &Bound<'_, PyAny>| -> PyResult<u64> {
            it.call_method0(intern!(py, "initial_seed"))?.extract()
        };
        let generator = device.object.bind(py).getattr(intern!(py, "generator"))?;
        Ok(seed(&generator)? != seed(self.copy.bind(py))?)
    }

    /// Runs `work`, which is given the op's generator if that is an argument, on the same numbers.
    #[allow(unsafe_code)]
    pub fn repeat<'py, T>(
        &self,
        py: Python<'py>,
        device: &Device,
        work: impl FnOnce(Option<&Bound<'py, PyAny>>) -> PyResult<T>,
    ) -> PyResult<T> {
        // The op may be replayed again.
        let then = copy_of(self.copy.bind(py), device)?;
        match &self.route {
            Route::Argument => work(Some(&then)),
            Route::Hook(hook) => {
                let address = then.getattr(intern!(py, "_cdata"))?.extract()?;
                // SAFETY: `then` owns that generator, which is a copy of the device's default one.
                unsafe { hook.replaced_by(address, || work(None)) }
            }
            Route::Default(generator) => rewound(generator.bind(py), then, device, || work(None)),
        }
    }
}

fn rewound<'py, T>(
    generator: &Bound<'py, PyAny>,
    then: Bound<'py, PyAny>,
    device: &Device,
    work: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let py = generator.py();
    if device.is_cuda {
        // After `set_state`, cuDNN's RNNs would seed their dropout afresh.
        let swap = |state| generator.call_method1(intern!(py, "graphsafe_set_state"), (state,));
        let now = generator.call_method0(intern!(py, "graphsafe_get_state"))?;
        let result = swap(then).and_then(|_| work());
        swap(now)?;
        return result;
    }
    let now = copy_of(generator, device)?;
    let result = load_state(generator, &then).and_then(|()| work());
    load_state(generator, &now)?;
    result
}

/// A generator in the same state. Unlike the tensor of `get_state`, no budget is charged for it.
fn copy_of<'py>(generator: &Bound<'py, PyAny>, device: &Device) -> PyResult<Bound<'py, PyAny>> {
    let copy = generator.call_method0(intern!(generator.py(), "clone_state"))?;
    // Up to PyTorch 2.12, a clone of MPS's generator has only the seed. Those of CUDA and of a
    // hooked CPU are known to be whole.
    let is_torchs = generator.get_type().is(&bindings(generator.py())?.generator_type);
    if !(is_torchs && (device.is_cuda || device.generator_hook.is_some())) {
        load_state(&copy, generator)?;
    }
    Ok(copy)
}

fn load_state(generator: &Bound<'_, PyAny>, source: &Bound<'_, PyAny>) -> PyResult<()> {
    let state = source.call_method0(intern!(source.py(), "get_state"))?;
    generator.call_method1(intern!(source.py(), "set_state"), (state,)).map(drop)
}
