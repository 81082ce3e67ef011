//! The state outside an op's arguments that decides its bits: settings, generator and stream.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::devices::{Device, StreamId};

/// The values of the first so many of [`Device::settings`].
type Settings = Arc<[Py<PyAny>]>;

/// What was in force when an op first ran.
pub struct Ambient {
    device: Arc<Device>,
    settings: Settings,
    /// A generator, and a copy of it from before the op.
    generator: Option<(Py<PyAny>, Py<PyAny>)>,
    stream: Option<StreamId>,
}

/// Settings rarely change, so ops share them. One entry for light ops and one for the rest.
#[derive(Default)]
pub struct LastSettings([Option<Settings>; 2]);

impl LastSettings {
    /// `is_light`: the op has no choice of algorithm or precision, so fewer settings matter.
    pub fn capture(
        &mut self,
        is_light: bool,
        generator: Option<Bound<'_, PyAny>>,
        device: Arc<Device>,
        py: Python<'_>,
    ) -> PyResult<Ambient> {
        let relevant = device.settings.iter().take_while(|(.., always)| *always || !is_light);
        let now = relevant.map(|(get, ..)| get.bind(py).call0());
        let now = now.collect::<PyResult<SmallVec<[_; 32]>>>()?;
        let last = &mut self.0[usize::from(is_light)];
        let unchanged = |old: &&Settings| {
            now.len() == old.len() && now.iter().zip(old.iter()).all(|(new, old)| same(new, old))
        };
        let settings = match last.as_ref().filter(unchanged) {
            Some(settings) => settings.clone(),
            None => last.insert(now.into_iter().map(Bound::unbind).collect()).clone(),
        };
        let generator = match generator {
            Some(it) => Some((it.clone().unbind(), copy_of(&it, &device)?.unbind())),
            None => None,
        };
        Ok(Ambient { settings, generator, stream: device.current_stream(py)?, device })
    }
}

fn same(new: &Bound<'_, PyAny>, old: &Py<PyAny>) -> bool {
    new.is(old) || new.eq(old).unwrap_or(false)
}

/// A generator in the same state. Unlike the tensor of `get_state`, no budget is charged for it.
fn copy_of<'py>(generator: &Bound<'py, PyAny>, device: &Device) -> PyResult<Bound<'py, PyAny>> {
    let copy = generator.call_method0(intern!(generator.py(), "clone_state"))?;
    if !device.is_cuda {
        // Up to PyTorch 2.12, a clone of MPS's generator has only the seed.
        load_state(&copy, generator)?;
    }
    Ok(copy)
}

fn load_state(generator: &Bound<'_, PyAny>, source: &Bound<'_, PyAny>) -> PyResult<()> {
    let state = source.call_method0(intern!(source.py(), "get_state"))?;
    generator.call_method1(intern!(source.py(), "set_state"), (state,)).map(drop)
}

impl Ambient {
    /// Runs `work` as things stood, then puts everything back.
    pub fn reinstate<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let mut changed = SmallVec::<[_; 2]>::new();
        let mut apply = || -> PyResult<()> {
            for ((get, set, _), then) in self.device.settings.iter().zip(self.settings.iter()) {
                let now = get.bind(py).call0()?;
                if !same(&now, then) {
                    changed.push((set, now));
                    set.call1(py, (then,))?;
                }
            }
            Ok(())
        };
        let run = || self.device.on_stream(py, self.stream, || self.rewound(py, work));
        let result = apply().and_then(|()| run());
        changed.into_iter().rev().try_for_each(|(set, now)| set.call1(py, (now,)).map(drop))?;
        result
    }

    fn rewound<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let Some((generator, then)) = &self.generator else { return work() };
        let (generator, then) = (generator.bind(py), then.bind(py));
        if self.device.is_cuda {
            // After `set_state`, cuDNN's RNNs would seed their dropout afresh.
            let swap = |state| generator.call_method1(intern!(py, "graphsafe_set_state"), (state,));
            let now = generator.call_method0(intern!(py, "graphsafe_get_state"))?;
            let result = swap(copy_of(then, &self.device)?).and_then(|_| work());
            swap(now)?;
            return result;
        }
        let now = copy_of(generator, &self.device)?;
        let result = load_state(generator, then).and_then(|()| work());
        load_state(generator, &now)?;
        result
    }
}
