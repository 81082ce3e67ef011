//! Sets the margin of `Budget("auto")` on CUDA from the allocator's model.

use lowtide_hooks::{Request, RequestLog};
use lowtide_timeline::{Device, DeviceKind, from_bytes};
use pyo3::prelude::*;

use crate::budget::BudgetState;

/// What one budget has learned of fragmentation.
#[pyclass(module = "lowtide._native.profile")]
#[derive(Default)]
pub struct Headroom {
    learned: lowtide_profile::Headroom,
    /// The requests of the open step and of the last, if they are studied.
    log: Option<RequestLog>,
    last: Option<Vec<Request>>,
}

#[pymethods]
impl Headroom {
    #[new]
    fn new() -> Headroom {
        Headroom::default()
    }

    /// A step is about to begin on CUDA device `index`. If the last was studied, `survey` is called
    /// for a snapshot and the free bytes.
    fn begin(
        &mut self,
        state: &Bound<'_, BudgetState>,
        index: u8,
        survey: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self.log = self.learned.begin().then(|| RequestLog::new(index));
        let Some(requests) = self.last.take() else { return Ok(()) };
        let (snapshot, free): (Vec<u8>, u64) = survey.call0()?.extract()?;
        let device = Device { kind: DeviceKind::Cuda, index: index.into() };
        let mut traces = from_bytes(&snapshot).into_iter().flat_map(|it| it.traces);
        let layout = traces.find(|trace| trace.device == device).unwrap_or_default();
        let counted = if state.borrow().is_total() { layout.peaks().active } else { 0 };
        state.py().detach(|| self.learned.rehearse(layout, &requests));
        let report = state.borrow().last.as_ref().map(|report| report.clone_ref(state.py()));
        let mut floor = Ok(0);
        let least = || {
            floor = report.map_or(Ok(0), |it| it.get().0.floor().map(|floor| floor.bytes.0));
            floor.unwrap_or(0).saturating_sub(counted)
        };
        state.borrow_mut().revise_margin(|present| self.learned.margin(present, free, least));
        floor.map(drop).map_err(crate::errors::planner_error)
    }

    fn end(&mut self, refused: bool) {
        self.last = self.log.take().and_then(RequestLog::finish);
        if refused {
            self.learned.note_refusal();
        }
    }
}
