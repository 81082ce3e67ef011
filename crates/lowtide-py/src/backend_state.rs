//! The state outside an op's arguments that decides its bits: settings, generator and stream.

use std::sync::Arc;

use lowtide_budget::DeviceTag;
use lowtide_hooks::Drawn;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::custom::Conduct;
use crate::devices::{Device, Setting, StreamId};
use crate::randomness::Randomness;

/// What a setting was, and what its [direct](Setting::direct) getter said then.
struct Value {
    object: Py<PyAny>,
    code: Option<u8>,
}

impl Value {
    fn read(py: Python<'_>, setting: &Setting) -> PyResult<Value> {
        Ok(Value { code: setting.direct.map(|it| it.read()), object: setting.get.call0(py)? })
    }

    fn is_in_force(&self, py: Python<'_>, setting: &Setting) -> PyResult<bool> {
        match setting.direct.zip(self.code) {
            Some((getter, code)) => Ok(getter.read() == code),
            None => Ok(same(&setting.get.bind(py).call0()?, &self.object)),
        }
    }
}

/// The values of the first so many of [`Device::settings`].
type Settings = Arc<[Value]>;

/// What was in force when an op first ran.
pub struct BackendState {
    device: Arc<Device>,
    settings: Settings,
    /// The default dtype does not matter to it.
    is_typed: bool,
    randomness: Option<Box<Randomness>>,
    stream: Option<StreamId>,
    /// Present for a custom call.
    conduct: Option<Box<Conduct>>,
}

/// Settings rarely change, so ops share them. One entry for light ops and one for the rest.
#[derive(Default)]
pub struct LastSettings([Option<(DeviceTag, Settings)>; 2]);

impl LastSettings {
    /// `is_light`: the op has no choice of algorithm or precision, so fewer settings matter.
    /// Returns `None` if a replay would probably change a setting under other threads.
    pub fn capture(
        &mut self,
        is_light: bool,
        is_typed: bool,
        randomness: Option<Randomness>,
        device: Arc<Device>,
        py: Python<'_>,
    ) -> PyResult<Option<BackendState>> {
        let last = &mut self.0[usize::from(is_light)];
        let holds = |(value, setting): (&Value, _)| value.is_in_force(py, setting).unwrap_or(false);
        let are_in_force = |(tag, values): &&(DeviceTag, Settings)| {
            *tag == device.tag && values.iter().zip(&device.settings).all(holds)
        };
        let settings = match last.as_ref().filter(are_in_force) {
            Some((_, settings)) => settings.clone(),
            None => {
                let relevant =
                    device.settings.iter().take_while(|it| it.always_matters || !is_light);
                let now = relevant.map(|it| Value::read(py, it)).collect::<PyResult<_>>()?;
                last.insert((device.tag, now)).1.clone()
            }
        };
        let is_passing = |(setting, now): (&Setting, &Value)| {
            let mut usual = setting.usual.bind(py).iter();
            !(is_typed && setting.is_default_dtype) && usual.any(|it| !same(&it, &now.object))
        };
        if lowtide_hooks::others_run_ops()
            && device.settings.iter().zip(settings.iter()).any(is_passing)
        {
            return Ok(None);
        }
        let randomness = randomness.map(Box::new);
        let stream = device.current_stream(py)?;
        Ok(Some(BackendState { settings, is_typed, randomness, stream, device, conduct: None }))
    }
}

/// The getter that `torch.set_flush_denormal` lacks. It is a mode of the thread's processor.
#[pyfunction]
pub fn flushes_denormals() -> bool {
    std::hint::black_box(std::hint::black_box(f32::MIN_POSITIVE) / 2.0).to_bits() == 0
}

fn same(new: &Bound<'_, PyAny>, old: &Py<PyAny>) -> bool {
    new.is(old) || new.eq(old).unwrap_or(false)
}

impl BackendState {
    /// A custom call has run, and has turned out to depend on `conduct`.
    pub fn with_conduct(mut self, conduct: Conduct) -> BackendState {
        self.randomness.take_if(|it| !conduct.draws && !it.is_given());
        BackendState { conduct: Some(Box::new(conduct)), ..self }
    }

    /// Whether one could stand for the other. No two ops draw the same numbers.
    pub fn is_same(&self, other: &BackendState) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
            && Arc::ptr_eq(&self.settings, &other.settings)
            && (self.is_typed, self.stream) == (other.is_typed, other.stream)
            && self.randomness.is_none()
            && other.randomness.is_none()
            && self.conduct.is_none()
            && other.conduct.is_none()
    }

    /// Comes when the op has run. Returns `None` if it could not draw the same numbers again.
    pub fn after_run(mut self, py: Python<'_>) -> PyResult<Option<BackendState>> {
        if let Some(randomness) = &self.randomness {
            match randomness.drawn(py, &self.device)? {
                Drawn::Nothing => self.randomness = None,
                Drawn::Alone => {}
                Drawn::WithOthers => return Ok(None),
            }
        }
        Ok(Some(self))
    }

    /// Runs `work` as things stood, then puts everything back. If the op was given a generator,
    /// `work` gets one to give it now.
    pub fn reinstate<'py, T>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(Option<&Bound<'py, PyAny>>) -> PyResult<T>,
    ) -> PyResult<T> {
        let mut changed = SmallVec::<[_; 2]>::new();
        let mut apply = || -> PyResult<()> {
            for (setting, then) in self.device.settings.iter().zip(self.settings.iter()) {
                if self.is_typed && setting.is_default_dtype {
                    continue;
                }
                if !then.is_in_force(py, setting)? {
                    let saved = setting.save.as_ref().unwrap_or(&setting.get).bind(py).call0()?;
                    changed.push((&setting.set, saved));
                    setting.set.call1(py, (&then.object,))?;
                }
            }
            Ok(())
        };
        let draw = || match &self.randomness {
            Some(randomness) => randomness.repeat(py, &self.device, work),
            None => work(None),
        };
        let run = || match &self.conduct {
            Some(conduct) => conduct.reinstate(py, draw),
            None => draw(),
        };
        let result = apply().and_then(|()| self.device.on_stream(py, self.stream, run));
        changed.into_iter().rev().try_for_each(|(set, now)| set.call1(py, (now,)).map(drop))?;
        result
    }
}
