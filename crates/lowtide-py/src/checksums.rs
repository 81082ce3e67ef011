//! Checksums of storages. An accelerator's stay on it, so that taking one does not wait.
//!
//! Most take one launch, which writes to some rows of a *page*. One more product shrinks the page
//! when it is full. A step takes hundreds, so the usual one runs no Python code.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use lowtide_codec::{DigestPlan, Fold};
use lowtide_ops::TensorShape;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::bytes;
use crate::devices::{Device, StreamId};
use crate::internals::Mold;
use crate::tensors::tensor_on;
use crate::torch::bindings;

/// Joining more digests than this for one copy to the host would take too much of the device.
const MOST_JOINED: u64 = 256 << 10;
/// With ever new sizes, what is known of them is forgotten at this count.
const MOST_SIZES: usize = 4096;

/// The rows of a page.
struct Rows {
    /// As the operand of a product, and as the result of one.
    operand: Py<PyAny>,
    results: Py<PyAny>,
    /// The key that closes it, if that is a product which the device is known to have.
    key: Option<Py<PyAny>>,
    /// For other operands.
    mold: Option<Mold>,
}

impl Rows {
    fn new(py: Python<'_>, device: &Device, shape: Fold) -> PyResult<Rows> {
        let (torch, args) = (bindings(py)?, (&device.torch_device, shape.rows, shape.width));
        let (operand, results, key) = torch.helper(py, &torch.open_page, args)?.extract()?;
        Ok(Rows { mold: Mold::like(torch, &operand)?, operand: operand.unbind(), results, key })
    }

    /// The digest of each row.
    fn fold(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (torch, Rows { operand, key, .. }) = (bindings(py)?, self);
        let multiply =
            |key| torch.bare_call(py, || torch.checksum_product.call1(py, (operand, key)));
        let slowly = || Ok(torch.helper(py, &torch.close_page, (operand,))?.unbind());
        or_slowly(py, key.as_ref().map(multiply), slowly)
    }
}

/// The result of a product that was `tried`, unless that raised. Doing it `slowly` then raises the
/// same again, unless the device only lacks a product of that shape.
fn or_slowly<T>(
    py: Python<'_>,
    tried: Option<PyResult<T>>,
    slowly: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let is_refused =
        |it: &PyResult<T>| it.as_ref().is_err_and(|it| it.is_instance_of::<PyRuntimeError>(py));
    tried.filter(|it| !is_refused(it)).unwrap_or_else(slowly)
}

/// A tensor of digests, and the stream that computes them.
struct Page {
    /// Present for as long as more may be written.
    open: Mutex<Option<Arc<Rows>>>,
    closed: PyOnceLock<Py<PyAny>>,
    /// The size of that.
    bytes: u64,
    device: Arc<Device>,
    stream: Option<StreamId>,
}

impl Page {
    fn open(&self) -> MutexGuard<'_, Option<Arc<Rows>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn close(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        self.closed.get_or_try_init(py, || {
            let rows = self.open().clone().expect("a page is open until it is closed");
            let closed = self.device.on_stream(py, self.stream, || rows.fold(py))?;
            *self.open() = None;
            Ok(closed)
        })
    }
}

/// The digest of one storage: some bytes of a page, once that is closed.
#[derive(Clone)]
pub struct Digest {
    page: Arc<Page>,
    bytes: Range<u32>,
}

/// How the storages of one size are digested into a page of one device.
struct Recipe {
    /// The shape of the page, and how many of its rows each takes.
    page: Fold,
    rows: u64,
    /// Present if that is one product which the device is known to have, with its key.
    product: Option<(Fold, Py<PyAny>)>,
}

/// The pages that are being filled. A page lives only as long as its digests.
#[derive(Default)]
pub struct Pages {
    /// One for each stream and shape, with that shape and how many of its rows are taken.
    open: Vec<(Weak<Page>, Fold, u64)>,
    /// By the device's tag and the size. `None` if such a digest is too large for a page.
    recipes: FxHashMap<(u32, u64), Option<Arc<Recipe>>>,
}

impl Pages {
    /// Queues the digest of `storage` on the current stream.
    pub fn digest(
        &mut self,
        storage: &Bound<'_, PyAny>,
        bytes: u64,
        device: &Arc<Device>,
    ) -> PyResult<Digest> {
        let (py, torch) = (storage.py(), bindings(storage.py())?);
        let (stream, result) = (device.current_stream(py)?, torch.checksum_result_bytes);
        let Some(recipe) = self.recipe(py, device, bytes)? else {
            let tensor = torch.helper(py, &torch.device_checksum, (storage,))?;
            let (bytes, open, closed) = (tensor.len()? as u64, None.into(), PyOnceLock::new());
            closed.get_or_init(py, || tensor.unbind());
            let page = Arc::new(Page { open, closed, bytes, device: device.clone(), stream });
            return Ok(Digest { page, bytes: 0..bytes as u32 });
        };
        let (page, rows, first) = self.take_rows(py, device, stream, &recipe)?;
        let start = first * recipe.page.width;
        let multiply = |(fold, key): &(Fold, _)| multiply(storage, *fold, key, (&rows, start));
        or_slowly(py, recipe.product.as_ref().map(multiply), || {
            self.recipes.remove(&(device.tag.0, bytes));
            torch.helper(py, &torch.device_checksum, (storage, &rows.operand, start)).map(drop)
        })?;
        Ok(Digest { page, bytes: (first * result) as u32..((first + recipe.rows) * result) as u32 })
    }

    fn recipe(
        &mut self,
        py: Python<'_>,
        device: &Device,
        bytes: u64,
    ) -> PyResult<Option<Arc<Recipe>>> {
        if let Some(known) = self.recipes.get(&(device.tag.0, bytes)) {
            return Ok(known.clone());
        }
        if self.recipes.len() >= MOST_SIZES {
            self.recipes.clear();
        }
        let torch = bindings(py)?;
        let recipe = DigestPlan::in_page(bytes, torch.checksum_result_bytes).map(|(plan, page)| {
            let product = plan.folds.first().filter(|_| plan.tail == 0).map(|&fold| {
                let shape = (&device.torch_device, fold.rows, fold.width);
                let key: Option<_> = torch.helper(py, &torch.key_for_fold, shape)?.extract()?;
                Ok::<_, PyErr>(key.map(|key| (fold, key)))
            });
            let (rows, product) = (plan.bytes.div_ceil(page.width), product.transpose()?.flatten());
            Ok::<_, PyErr>(Arc::new(Recipe { page, rows, product }))
        });
        Ok(self.recipes.entry((device.tag.0, bytes)).or_insert(recipe.transpose()?).clone())
    }

    /// The stream's open page and the first of enough free rows. A page without them is closed.
    fn take_rows(
        &mut self,
        py: Python<'_>,
        device: &Arc<Device>,
        stream: Option<StreamId>,
        &Recipe { page: shape, rows: count, .. }: &Recipe,
    ) -> PyResult<(Arc<Page>, Arc<Rows>, u64)> {
        self.open.retain(|(page, ..)| page.upgrade().is_some_and(|page| page.open().is_some()));
        let mut full = None;
        for (page, _, taken) in self.open.iter_mut().filter(|it| it.1 == shape) {
            let is_ours = |page: &Arc<Page>| page.device.tag == device.tag && page.stream == stream;
            let Some(page) = page.upgrade().filter(is_ours) else { continue };
            full = page.open().clone();
            if let Some(rows) = full.take_if(|_| *taken + count <= shape.rows) {
                return Ok((page, rows, std::mem::replace(taken, *taken + count)));
            }
            page.close(py)?;
        }
        let torch = bindings(py)?;
        let rows = match full.filter(|rows| rows.key.is_some()) {
            Some(rows) => torch
                .bare(py, || rows.operand.call_method0(py, intern!(py, "zero_")))
                .map(|_| rows)?,
            None => Arc::new(Rows::new(py, device, shape)?),
        };
        let bytes = shape.rows * torch.checksum_result_bytes;
        let (open, closed) = (Mutex::new(Some(Arc::clone(&rows))), PyOnceLock::new());
        let page = Arc::new(Page { open, closed, bytes, device: device.clone(), stream });
        self.open.push((Arc::downgrade(&page), shape, count));
        Ok((page, rows, 0))
    }
}

/// What `storages.checksum` does for a plan of one `fold`, into a page from its byte `start` on.
fn multiply(
    storage: &Bound<'_, PyAny>,
    fold: Fold,
    key: &Py<PyAny>,
    (Rows { operand, results, mold, .. }, start): (&Rows, u64),
) -> PyResult<()> {
    const RESULT_ITEM_BYTES: u64 = 4;
    let (py, torch) = (storage.py(), bindings(storage.py())?);
    let item_bytes = torch.checksum_item_bytes;
    let (rows, length) = (fold.rows as i64, (fold.width / item_bytes) as i64);
    let shape =
        TensorShape { sizes: smallvec![rows, length], strides: smallvec![length, 1], item_bytes };
    let columns = torch.checksum_result_bytes / RESULT_ITEM_BYTES;
    torch.bare_call(py, || {
        let matrix = tensor_on(storage, (operand.bind(py), mold.as_ref()), &shape, 0)?;
        let part = (results, (fold.rows, columns), (columns, 1), start / RESULT_ITEM_BYTES);
        let options = PyDict::new(py);
        options.set_item(intern!(py, "out"), torch.reinterpret.call1(py, part)?)?;
        torch.checksum_product.call(py, (matrix, key), Some(&options)).map(drop)
    })
}

/// The first pair that differs. The host waits for each device once.
pub fn first_mismatch(py: Python<'_>, pairs: &[[Digest; 2]]) -> PyResult<Option<usize>> {
    let mut places = FxHashMap::default();
    let (mut runs, mut end) = (Vec::<(Vec<&Page>, u64)>::new(), 0);
    for Digest { page, .. } in pairs.iter().flatten() {
        let Entry::Vacant(place) = places.entry(Arc::as_ptr(page)) else { continue };
        place.insert(end);
        if page.bytes == 0 {
            continue;
        }
        end += page.bytes;
        let has_room = |(pages, bytes): &&mut (Vec<&Page>, u64)| {
            pages[0].device.tag == page.device.tag && bytes + page.bytes <= MOST_JOINED
        };
        match runs.last_mut().filter(has_room) {
            Some((pages, bytes)) => {
                pages.push(page);
                *bytes += page.bytes;
            }
            None => runs.push((vec![page], page.bytes)),
        }
    }
    let mut all = Vec::with_capacity(end as usize);
    for (pages, _) in runs {
        bytes::reading(&read_back(py, &pages)?, |bytes| all.extend_from_slice(bytes))?;
    }
    let bytes_of = |Digest { page, bytes }: &Digest| {
        &all[places[&Arc::as_ptr(page)] as usize..][bytes.start as usize..bytes.end as usize]
    };
    Ok(pairs.iter().position(|[found, expected]| bytes_of(found) != bytes_of(expected)))
}

/// A CPU storage with the bytes of `pages`, which are all of one device.
fn read_back<'py>(py: Python<'py>, pages: &[&Page]) -> PyResult<Bound<'py, PyAny>> {
    let (torch, device) = (bindings(py)?, &pages[0].device);
    let tensors = pages.iter().map(|page| page.close(py)).collect::<PyResult<Vec<_>>>()?;
    let mut awaited = vec![device.current_stream(py)?];
    for page in pages {
        if let Some(stream) = page.stream.filter(|_| !awaited.contains(&page.stream)) {
            awaited.push(page.stream);
            device.wait_for(py, stream)?;
        }
    }
    torch.helper(py, &torch.read_back, (tensors,))
}

/// For `bytes` bytes and products that make `result` bytes of each row: the rows and width of each
/// product, the bytes of the tail, and those of the digest.
#[pyfunction]
pub fn digest_plan(bytes: u64, result: u64, is_in_page: bool) -> (Vec<(u64, u64)>, u64, u64) {
    let in_page = DigestPlan::in_page(bytes, result).filter(|_| is_in_page).map(|it| it.0);
    let DigestPlan { folds, tail, bytes } = in_page.unwrap_or(DigestPlan::new(bytes, result));
    (folds.into_iter().map(|fold| (fold.rows, fold.width)).collect(), tail, bytes)
}
