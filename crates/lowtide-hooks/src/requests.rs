//! The blocks that a CUDA device hands out and takes back during one step.

use crate::gauge::{Device, GAUGES};
use crate::vacancy;

/// A longer list would take too long to replay, so it is given up.
const MOST_REQUESTS: usize = 1 << 20;

/// A block's address and size. The size is negative when it is freed.
pub type Request = (u64, i64);

pub(crate) struct List {
    device: Device,
    requests: Vec<Request>,
}

impl List {
    pub fn note(&mut self, device: Device, request: Request) {
        if device == self.device && self.requests.len() < MOST_REQUESTS {
            self.requests.push(request);
        }
    }
}

/// Lists a hooked CUDA device's requests until it is dropped.
#[derive(Debug)]
pub struct RequestLog(usize);

impl RequestLog {
    /// Starts the list.
    pub fn new(index: u8) -> RequestLog {
        let lists = &mut GAUGES.lock().lists;
        let slot = vacancy(lists);
        lists[slot] = Some(List { device: Device::Cuda(index), requests: Vec::new() });
        RequestLog(slot)
    }

    /// The requests in order, unless there were too many.
    pub fn finish(self) -> Option<Vec<Request>> {
        let requests = std::mem::take(&mut GAUGES.lock().lists[self.0].as_mut()?.requests);
        (requests.len() < MOST_REQUESTS).then_some(requests)
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        GAUGES.lock().lists[self.0] = None;
    }
}
