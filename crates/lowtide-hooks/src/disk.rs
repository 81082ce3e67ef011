//! Files in the user's folder. They have no name, so nobody else can open one, and none outlives
//! the process.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lowtide_offload::Gaps;
use lowtide_text::Obstacle;
use lowtide_units::Bytes;

/// What is left free on the disk, for checkpoints and logs. A small disk keeps a tenth.
const RESERVE: Bytes = Bytes(1 << 30);

pub(crate) fn failure(folder: &Path, error: io::Error) -> Obstacle {
    Obstacle::Disk(folder.display().to_string(), error.to_string())
}

pub(crate) fn new_file(folder: &Path) -> Result<File, Obstacle> {
    let file = tempfile::tempfile_in(folder).map_err(|error| failure(folder, error))?;
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))
        .map_err(|error| failure(folder, error))?;
    Ok(file)
}

/// Takes the space now, so that no later write can find the disk full.
pub(crate) fn lengthen(folder: &Path, file: &File, len: Bytes) -> Result<(), Obstacle> {
    let failed = |error| failure(folder, error);
    let disk = fs4::statvfs(folder).map_err(failed)?;
    let (free, reserve) =
        (Bytes(disk.available_space()), Bytes(disk.total_space() / 10).min(RESERVE));
    let wanted = len.above(Bytes(file.metadata().map_err(failed)?.len()));
    if wanted + reserve > free {
        return Err(Obstacle::DiskFull {
            folder: folder.display().to_string(),
            wanted,
            free,
            reserve,
        });
    }
    fs4::fs_std::FileExt::allocate(file, len.0).map_err(failed)
}

/// Fails unless tensors could be moved to `folder`.
pub fn check_folder(folder: &Path) -> Result<(), Obstacle> {
    let file = new_file(folder)?;
    #[cfg(target_os = "linux")]
    if rustix::fs::fstatfs(&file).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) {
        return Err(Obstacle::DiskInMemory(folder.display().to_string()));
    }
    drop(file);
    Ok(())
}

/// A file for the saved tensors of an accelerator, whose kernels cannot read a mapped one.
pub struct Shelf {
    folder: Arc<PathBuf>,
    file: File,
    len: u64,
    gaps: Gaps,
}

impl Shelf {
    /// An empty one.
    pub fn new(folder: Arc<PathBuf>) -> Result<Shelf, Obstacle> {
        Ok(Shelf { file: new_file(&folder)?, folder, len: 0, gaps: Gaps::default() })
    }

    /// Returns the place of the bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Range<u64>, Obstacle> {
        let len = bytes.len() as u64;
        let start = match self.gaps.take(len) {
            Some(start) => start,
            None => {
                lengthen(&self.folder, &self.file, Bytes(self.len + len))?;
                self.len += len;
                self.len - len
            }
        };
        let written =
            self.file.seek(SeekFrom::Start(start)).and_then(|_| self.file.write_all(bytes));
        written
            .inspect_err(|_| self.free(start..start + len))
            .map_err(|it| failure(&self.folder, it))?;
        Ok(start..start + len)
    }

    /// Fills `bytes` from a place.
    pub fn read(&mut self, place: &Range<u64>, bytes: &mut [u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(place.start))?;
        self.file.read_exact(bytes)
    }

    /// Lets a place be used again.
    pub fn free(&mut self, place: Range<u64>) {
        self.gaps.give(place);
    }

    /// The bytes that it holds.
    pub fn held(&self) -> Bytes {
        Bytes(self.len - self.gaps.total())
    }
}
