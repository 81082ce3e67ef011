//! The state outside an op's arguments that decides its bits: settings, generator and stream.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::guard::within;
use crate::tensors::Device;
use crate::torch::Bindings;

/// The values of the first so many of [`Bindings::settings`].
type Settings = Arc<[Py<PyAny>]>;

/// What was in force when an op first ran.
pub struct Ambient {
    settings: Settings,
    /// A generator, and a copy of it from before the op.
    generator: Option<(Py<PyAny>, Py<PyAny>)>,
    stream: Option<Py<PyAny>>,
}

/// Settings rarely change, so ops share them. One entry for light ops and one for the rest.
#[derive(Default)]
pub struct LastSettings([Option<Settings>; 2]);

impl LastSettings {
    /// `is_light`: the op has no choice of algorithm or precision, so fewer settings matter.
    pub fn capture(
        &mut self,
        torch: &Bindings,
        is_light: bool,
        generator: Option<Bound<'_, PyAny>>,
        device: &Device,
        py: Python<'_>,
    ) -> PyResult<Ambient> {
        let relevant = torch.settings.iter().take_while(|(.., always)| *always || !is_light);
        let now = relevant.map(|(get, ..)| get.bind(py).call0());
        let now = now.collect::<PyResult<SmallVec<[_; 24]>>>()?;
        let last = &mut self.0[usize::from(is_light)];
        let unchanged =
            |old: &&Settings| now.iter().zip(old.iter()).all(|(new, old)| same(new, old));
        let settings = match last.as_ref().filter(unchanged) {
            Some(settings) => settings.clone(),
            None => last.insert(now.into_iter().map(Bound::unbind).collect()).clone(),
        };
        let generator = match generator {
            Some(it) => {
                Some((it.clone().unbind(), it.call_method0(intern!(py, "clone_state"))?.unbind()))
            }
            None => None,
        };
        let stream = device.current_stream.as_ref().map(|get| get.call0(py)).transpose()?;
        Ok(Ambient { settings, generator, stream })
    }
}

fn same(new: &Bound<'_, PyAny>, old: &Py<PyAny>) -> bool {
    new.is(old) || new.eq(old).unwrap_or(false)
}

impl Ambient {
    /// Runs `work` as things stood, then puts everything back.
    pub fn reinstate<T>(
        &self,
        torch: &Bindings,
        device: &Device,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let mut changed = SmallVec::<[_; 2]>::new();
        let mut apply = || -> PyResult<()> {
            for ((get, set, _), then) in torch.settings.iter().zip(self.settings.iter()) {
                let now = get.bind(py).call0()?;
                if !same(&now, then) {
                    changed.push((set, now));
                    set.call1(py, (then,))?;
                }
            }
            Ok(())
        };
        let result = apply().and_then(|()| self.on_stream(device, py, || self.rewound(py, work)));
        changed.into_iter().rev().try_for_each(|(set, now)| set.call1(py, (now,)).map(drop))?;
        result
    }

    fn on_stream<T>(
        &self,
        device: &Device,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        match (&self.stream, &device.current_stream) {
            (Some(then), Some(get)) if !same(&get.bind(py).call0()?, then) => {
                within(device.object.bind(py).call_method1("on_stream", (then,))?, work)
            }
            _ => work(),
        }
    }

    fn rewound<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let Some((generator, then)) = &self.generator else { return work() };
        let load = |source: &Py<PyAny>| {
            let state = source.call_method0(py, intern!(py, "get_state"))?;
            generator.call_method1(py, intern!(py, "set_state"), (state,))
        };
        let now = generator.call_method0(py, intern!(py, "clone_state"))?;
        let result = load(then).and_then(|_| work());
        load(&now)?;
        result
    }
}
